"""A real graph task for a compiled graph to run in, so that the callbacks that it queues fire.

The graph runs as the first callback of a one-node eager backward. As on stock, no node is then
current, and anomaly mode has none to blame for an error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from . import _torch
from ._seeds import Seeds
from ._window import approach, approaching

# By the id of the seed. A device's thread may run other backwards' nodes, and their carriers, before ours.
_jobs: dict[int, Callable[[], None]] = {}


class Carrier:
    def __init__(self) -> None:
        # The node of a leaf does nothing once the leaf needs no gradient.
        self._leaf = torch.zeros((), device="cpu", requires_grad=True)
        self._leaf.register_hook(_queue_job)
        self._root, self._seeds = (get_gradient_edge(self._leaf),), Seeds()
        self._leaf.requires_grad_(False)

    def run(
        self, job: Callable[[], None], keep_graph: bool, create_graph: bool, accumulate_grad: bool, **options: Any
    ) -> None:
        """The flags are the caller's, since hooks can ask the engine about them."""
        inputs = () if accumulate_grad else self._root
        seed = self._seeds.take()
        try:
            approach(id(seed), seed)
            _jobs[id(seed)] = job
            _torch.run_engine(self._root, (seed,), keep_graph, create_graph, inputs, True, accumulate_grad, **options)
        finally:
            approaching.pop(id(seed), None)
            _jobs.pop(id(seed), None)
            self._seeds.give_back(seed)


def _queue_job(seed: torch.Tensor) -> None:
    approaching.pop(id(seed), None)
    _torch.queue_callback(_jobs.pop(id(seed)))
