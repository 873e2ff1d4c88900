"""Counting collectives for the report. `traffic.pxi` keeps the counts."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ... import _torch
from ..._patching.fingerprint import places
from ..._patching.patches import Patches
from ..._torch.frames import hidden_from_dynamo
from .. import tally

# `distribute_tensor` and `run_check` call these, which are no functional collectives.
DIRECT = places("torch.distributed.tensor._collective_utils", "scatter broadcast")
COMPARING_SHAPES = "torch.distributed.tensor._api:check_tensor_meta"
MAKING_A_TRACKER = "torch.distributed.tensor._random:OffsetBasedRNGTracker.__init__"


def install(patches: Patches) -> None:
    _install_kernels(patches.native)
    patches.set(tally, "count_collective", patches.native.count_collective)
    for place in DIRECT:
        patches.wrap(place, _counting)
    patches.wrap(COMPARING_SHAPES, _counting_comparisons)
    patches.wrap(MAKING_A_TRACKER, _counting_shared_states)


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


def _counting_comparisons(compare: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    def call(*args: Any, **kwargs: Any) -> Any:
        for _ in ("lengths", "pickles"):  # which hold no tensor's data
            tally.count_collective("all_gather", 0)
        return compare(*args, **kwargs)

    return call


def _counting_shared_states(init: Callable[..., None]) -> Callable[..., None]:
    @hidden_from_dynamo
    def call(self: Any, device_mesh: Any, run_state_sync: bool = True) -> None:
        init(self, device_mesh, run_state_sync)
        if run_state_sync:
            tally.count_collective("broadcast", torch.get_device_module(device_mesh.device_type).get_rng_state().nbytes)

    return call
