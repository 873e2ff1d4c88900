"""The sizes of all ranks' shards, which every rank works out alike.

A tracer's size may be a symbol. Asking whether something `holds` of it adds a guard, and leaves the graph dynamic.
"""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from .. import _torch
from .._torch import DTensorSpec


def has_symbols(spec: DTensorSpec) -> bool:
    return not all(type(size) is int for size in spec.shape)


def holds(condition: Any) -> bool:
    """False if it depends on data that a tracer does not have."""
    return condition if type(condition) is bool else guard_or_false(condition)


def may_hold(condition: Any) -> bool:
    """True if it depends on data that a tracer does not have."""
    return condition if type(condition) is bool else guard_or_true(condition)


def sharded_dim(placement: Any) -> int | None:
    return placement.dim if isinstance(placement, _torch.Shard | _torch.StridedShard) else None


def piece_sizes(spec: DTensorSpec, dim: int) -> list[int]:
    """The lengths that the ranks' shards have along one dimension."""
    sizes = [spec.shape[dim]]
    for placement, count in zip(spec.placements, spec.mesh.shape, strict=True):
        if sharded_dim(placement) == dim:
            factor = getattr(placement, "split_factor", 1)
            pieces = (piece for size in sizes for piece in _cut(size, count, factor))
            sizes = list({str(piece): piece for piece in pieces}.values())  # a symbol has no hash
    return sizes


def _cut(size: int, count: int, factor: int) -> list[int]:
    if factor != 1:
        return [sum(chunk_length(part, count, rank) for part in chunk_lengths(size, factor)) for rank in range(count)]
    # At most three lengths, so that a graph's guards do not grow with the number of ranks.
    first = chunk_length(size, count, 0)
    last_filled = torch.sym_min(size, (size - 1) % torch.sym_max(first, 1) + 1)
    return [first, chunk_length(size, count, count - 1), last_filled]


def has_piece(spec: DTensorSpec, dim: int, length: int) -> bool:
    return any(holds(size == length) for size in piece_sizes(spec, dim))


def may_have_piece(spec: DTensorSpec, dim: int, length: int) -> bool:
    return any(may_hold(size == length) for size in piece_sizes(spec, dim))


def is_uneven(spec: DTensorSpec, dim: int) -> bool:
    """Or may be, for some data."""
    count = 1
    for placement, size in zip(spec.placements, spec.mesh.shape, strict=True):
        if sharded_dim(placement) == dim:
            count *= size * getattr(placement, "split_factor", 1)
    if not may_hold(spec.shape[dim] % count != 0):
        return False
    first, *others = piece_sizes(spec, dim)
    return any(may_hold(size != first) for size in others)


def chunk_length(size: int, count: int, index: int) -> int:
    if count == 1:
        return size
    longest = (size + count - 1) // count
    return torch.sym_max(0, torch.sym_min(longest, size - index * longest)) if index else longest


def chunk_lengths(size: int, count: int) -> list[int]:
    return [chunk_length(size, count, index) for index in range(count)]
