"""Gathers that torch merges into one over a flattened mesh, which cuts an uneven dimension in other places."""

import math
from collections.abc import Callable
from typing import Any

from .. import _torch
from .._torch.frames import hidden_from_dynamo
from . import agreement, kinds
from .sizes import chunk_lengths, sharded_dim


def merging_soundly(merge: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    @hidden_from_dynamo
    def call(changes: list[Any], mesh: _torch.DeviceMesh, *placements: Any) -> list[Any]:
        merged = merge(changes, mesh, *placements)
        if len(merged) == len(changes):
            return merged
        if not agreement.is_on(kinds.Kind.FLATTENED_GATHER, mesh):
            return merged
        sound, place = [], 0
        for change in merged:
            dims = getattr(change, "original_mesh_dims", (change.mesh_dim,))
            if _is_cut_alike(change, [mesh.size(dim) for dim in dims]):
                sound.append(change)
            else:
                kinds.note(kinds.Kind.FLATTENED_GATHER, "redistribute")
                sound += changes[place : place + len(dims)]
            place += len(dims)
        return sound

    return call


def _is_cut_alike(change: Any, counts: list[int]) -> bool:
    """The ranks of the merged collective all have the same `logical_shape`, so they agree on this."""
    if len(counts) > 1 and any(isinstance(one, _torch.StridedShard) for one in change.src_dst_placements):
        return False  # torch merges these, and then asserts that it has not
    dim = sharded_dim(change.src_dst_placements[0])
    if dim is None or len(counts) == 1 or change.logical_shape[dim] % math.prod(counts) == 0:
        return True
    nested = [size := int(change.logical_shape[dim])]
    for count in counts:
        nested = [length for piece in nested for length in chunk_lengths(piece, count)]
    return nested == chunk_lengths(size, math.prod(counts))
