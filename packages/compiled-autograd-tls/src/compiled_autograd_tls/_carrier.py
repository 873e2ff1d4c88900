"""A real graph task for a compiled graph to run in, so that the callbacks that it queues fire.

The graph runs as the first callback of a one-node eager backward. As on stock, no node is then
current, and anomaly mode has none to blame for an error.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from . import _torch
from ._window import approach, approaching


class _Handed(threading.local):
    job: Any = None


_handed = _Handed()


class Carrier:
    def __init__(self) -> None:
        # The node of a leaf does nothing once the leaf needs no gradient.
        self._leaf = torch.zeros((), device="cpu", requires_grad=True)
        self._leaf.register_hook(_queue_job)
        self._root, self._seed = (get_gradient_edge(self._leaf),), (torch.zeros((), device="cpu"),)
        self._leaf.requires_grad_(False)

    def run(
        self, job: Callable[[], None], keep_graph: bool, create_graph: bool, accumulate_grad: bool, **options: Any
    ) -> None:
        """The flags are the caller's, since hooks can ask the engine about them."""
        inputs = () if accumulate_grad else self._root
        try:
            approach(id(job))
            _handed.job = job
            _torch.run_engine(
                self._root, self._seed, keep_graph, create_graph, inputs, True, accumulate_grad, **options
            )
        finally:
            approaching.pop(id(job), None)
            _handed.job = None


def _queue_job(_: object) -> None:
    job, _handed.job = _handed.job, None
    approaching.pop(id(job), None)
    _torch.queue_callback(job)
