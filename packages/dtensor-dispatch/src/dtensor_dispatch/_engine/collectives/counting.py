"""Counting collectives for the report. `traffic.pxi` keeps the counts."""

import functools
from collections.abc import Callable
from typing import Any

from ... import _torch
from ..._patching.fingerprint import places
from ..._patching.patches import Patches
from ..._torch.frames import hidden_from_dynamo
from .. import tally

# `distribute_tensor` and `run_check` call these, which are no functional collectives.
DIRECT = places("torch.distributed.tensor._collective_utils", "scatter broadcast")


def install(patches: Patches) -> None:
    _install_kernels(patches.native)
    patches.set(tally, "count_collective", patches.native.count_collective)
    for place in DIRECT:
        patches.wrap(place, _counting)


@functools.cache
def _install_kernels(native: Any) -> None:
    for op, kind in _torch.sending_ops():
        native.install_counting_kernels(op, kind)


def _counting(send: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    def call(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if type(size := tensor.numel()) is int:  # and not symbolic
            tally.count_collective(send.__name__, size * tensor.element_size())
        return send(tensor, *args, **kwargs)

    return call
