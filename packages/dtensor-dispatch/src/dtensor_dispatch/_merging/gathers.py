"""One gather for the layers that read the same input in a row.

Each thread keeps its latest gather, until the next redistribution or backward, or until the input is freed. Whether a
layer gets it depends only on the calls that every rank makes, and never on what is still in memory.
"""

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from .. import _torch
from .._torch import DTensor, decisions, merging, storages
from .._torch.frames import hidden_from_dynamo
from . import choice, interruptions
from .layers import Layer

_UNSEEN_WRITE = (
    "With merge_collectives, two layers read one input that was changed between them through `.data`, numpy or a "
    "collective. Write to the tensor itself, under torch.no_grad() if need be, or give the second layer a copy."
)


class _Gather(NamedTuple):
    given: Callable[[], torch.Tensor | None]  # the layers' input, or its base
    edge: Hashable  # of the input, as is the next
    version: int
    conditions: Hashable
    modules: "weakref.WeakSet[torch.nn.Module]"  # that have read it. One that comes again has begun another step.
    own_bytes: torch.Tensor  # this rank's part, as it was
    local: torch.Tensor
    spec: _torch.DTensorSpec


class _Latest(threading.local):
    def __init__(self) -> None:
        self.gathers: list[_Gather] = []  # at most one. The input may be freed on another thread.


latest = _Latest()


def drop() -> None:
    latest.gathers.clear()


def before_collective(mesh: _torch.DeviceMesh) -> None:
    drop()
    choice.agree(mesh)


def gathered(layer: Layer, source: DTensor, placements: Any, redistribute: Callable[[Any], DTensor]) -> DTensor:
    conditions = _conditions(layer, source, placements)
    if conditions is not None and _can_share(layer, conditions, source, placements):
        [gather] = latest.gathers
        merging.assert_on_device(_bytes_of(source).eq(gather.own_bytes).all(), _UNSEEN_WRITE)
        gather.modules.add(layer.module)
        result = redistribute(source.placements)  # which sends nothing, and has the gather's backward
        decisions.set_contents(result, _for(layer, gather.local), copy.copy(gather.spec))
        return result
    before_collective(source.device_mesh)
    result = redistribute(placements)
    if conditions is not None:
        base, edge = merging.identity_of(layer.given)
        given = weakref.ref(base, functools.partial(_clear, latest.gathers)), edge, storages.version_of(layer.given)
        data = _bytes_of(source).clone(), _for(layer, _torch.local_of(result)), copy.copy(_torch.spec_of(result))
        latest.gathers.append(_Gather(*given, conditions, weakref.WeakSet([layer.module]), *data))
    return result


def _can_share(layer: Layer, conditions: Hashable, source: DTensor, placements: Any) -> bool:
    base, edge = merging.identity_of(layer.given)
    for one in latest.gathers:
        if one.given() is base and one.conditions == conditions and layer.module not in one.modules:
            if one.version == storages.version_of(layer.given):
                return one.edge == edge
            mesh_dims = [dim for dim, old in enumerate(source.placements) if old != placements[dim]]
            interruptions.require_of_all(interruptions.INPUT_WRITE, source.device_mesh, mesh_dims)
    return False


def _conditions(layer: Layer, source: DTensor, placements: Any) -> Hashable:
    """What must be the same for two layers to share. None if this one shares with none."""
    local, hook = storages.without_async(_torch.local_of(source)), merging.saving_hook()
    # A backward needs more memory than one gather, but without one, keeping a large gather would raise the peak.
    is_affordable = merging.is_training() or source.numel() * source.element_size() <= choice.BUCKET_BYTES
    if not is_affordable or type(local) not in storages.PLAIN or layer.given.is_inference() or local.is_inference():
        return None
    if hook is not None and not type(hook).__weakrefoffset__:
        return None
    # A checkpointed region must make the same calls when it runs again, so it shares only within itself.
    region = hook and weakref.ref(hook)
    return region, layer.given.storage_offset(), layer.given.stride(), _torch.spec_of(source), tuple(placements)


def _for(layer: Layer, local: torch.Tensor) -> torch.Tensor:
    """Another sort of layer might write to its input."""
    return local if layer.is_linear else local.clone()


def _bytes_of(tensor: DTensor) -> Any:
    return _torch.local_of(tensor).detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


@hidden_from_dynamo
def _clear(gathers: list[_Gather], _: object) -> None:
    gathers.clear()
