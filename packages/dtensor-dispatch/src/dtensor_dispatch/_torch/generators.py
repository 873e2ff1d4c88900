"""The private names of the tracker that gives each rank its own stretch of a device's random numbers."""

import types
from typing import Any

import torch
from torch.distributed.tensor import _random

from . import DTensorSpec

OFFSET_BYTES = slice(8, 16)  # in a generator's state


def tracker_for(device: torch.device) -> Any:
    """None unless it is torch's own, and would only move the offset of the current device, which this is."""
    tracker: Any = _random._rng_tracker
    if type(tracker) is not _random.OffsetBasedRNGTracker or any(map(callable, vars(tracker).values())):
        return None
    is_usual = tracker.distribute_region_enabled and tracker._device.type == device.type != "hpu"
    return tracker if is_usual and tracker._device_handle.current_device() == device.index else None


def device_module_of(tracker: Any) -> Any:
    return tracker._device_handle


def offsets_of(tracker: Any, spec: DTensorSpec) -> tuple[int, int]:
    """How far this rank's numbers lie from the first, and how many the ranks use between them."""
    first, last = types.SimpleNamespace(offset=0), types.SimpleNamespace(offset=0)
    tracker._set_pre_op_offset(first, spec)
    tracker._set_post_op_offset(last, spec, 0)
    return int(first.offset), int(last.offset)
