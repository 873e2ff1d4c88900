"""The sizes of all ranks' shards, which every rank works out alike."""

from typing import Any

from .. import _torch
from .._torch import DTensorSpec


def has_symbols(spec: DTensorSpec) -> bool:
    """Asking about a tracer's symbolic size would tie its graph to one value."""
    return not all(type(size) is int for size in spec.shape)


def sharded_dim(placement: Any) -> int | None:
    return placement.dim if isinstance(placement, _torch.Shard | _torch.StridedShard) else None


def piece_sizes(spec: DTensorSpec, dim: int) -> set[int]:
    """The lengths that the ranks' shards have along one dimension."""
    sizes = {int(spec.shape[dim])}
    for placement, count in zip(spec.placements, spec.mesh.shape, strict=True):
        if sharded_dim(placement) == dim:
            factor = getattr(placement, "split_factor", 1)
            sizes = {
                sum(chunk_length(part, count, rank) for part in chunk_lengths(size, factor))
                for size in sizes
                for rank in range(count)
            }
    return sizes


def is_uneven(spec: DTensorSpec, dim: int) -> bool:
    count = 1
    for placement, size in zip(spec.placements, spec.mesh.shape, strict=True):
        if sharded_dim(placement) == dim:
            count *= size * getattr(placement, "split_factor", 1)
    return bool(spec.shape[dim] % count != 0) and len(piece_sizes(spec, dim)) > 1


def chunk_length(size: int, count: int, index: int) -> int:
    longest = -(-size // count)
    return max(0, min(longest, size - index * longest))


def chunk_lengths(size: int, count: int) -> list[int]:
    return [chunk_length(size, count, index) for index in range(count)]
