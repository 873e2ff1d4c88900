"""Ops whose rule shards the operands in a way that fits their sizes only sometimes."""

from collections.abc import Callable

from .._torch import DTensorSpec
from .decisions import Decision, Remedy, Replicated
from .kinds import Kind
from .sizes import chunk_length, holds, may_have_piece, may_hold, piece_sizes, sharded_dim


def _replicating_where(is_misfit: Callable[[Decision, int], bool]) -> Callable[[Decision], Remedy]:
    def review(decision: Decision) -> Remedy:
        found = [mesh_dim for mesh_dim in decision.mesh_dims() if is_misfit(decision, mesh_dim)]
        return Replicated(Kind.MISFIT, found) if found else None

    return review


@_replicating_where
def gathers_from_other_rows(decision: Decision, mesh_dim: int) -> bool:
    """The index may be shorter than the source, and is then cut in other places."""
    source, index = decision.used
    dim = sharded_dim(source.placements[mesh_dim])
    if (
        dim is None
        or dim != sharded_dim(index.placements[mesh_dim])
        or not may_hold(source.shape[dim] != index.shape[dim])
    ):
        return False
    count = decision.mesh.size(mesh_dim)
    first_of_source, first_of_index = (chunk_length(spec.shape[dim], count, 0) for spec in (source, index))
    return _times_cut(source, dim) > 1 or may_hold(first_of_source != first_of_index)


def _times_cut(spec: DTensorSpec, dim: int) -> int:
    return sum(1 + hasattr(one, "split_factor") for one in spec.placements if sharded_dim(one) == dim)


@_replicating_where
def solves_with_whole_batch(decision: Decision, mesh_dim: int) -> bool:
    """One operand stays whole, which is right only where it is broadcast."""
    for sharded, whole in (decision.used, decision.used[::-1]):
        dim = sharded_dim(sharded.placements[mesh_dim])
        if dim is not None and dim < sharded.ndim - 2 and whole.placements[mesh_dim].is_replicate():
            return sharded.ndim - dim <= whole.ndim and may_hold(whole.shape[dim - sharded.ndim] != 1)
    return False


@_replicating_where
def squeezes_a_shard(decision: Decision, mesh_dim: int) -> bool:
    [spec], named = decision.used, decision.argument("dim")
    dim = sharded_dim(spec.placements[mesh_dim])
    if dim is None or holds(spec.shape[dim] == 1):
        return False
    is_named = named is None or dim in [one % spec.ndim for one in ([named] if isinstance(named, int) else named)]
    return is_named and may_have_piece(spec, dim, 1)


@_replicating_where
def shuffles_part_of_a_group(decision: Decision, mesh_dim: int) -> bool:
    """torch plans the views that the op decomposes to, and then runs the op itself on each shard."""
    [spec] = decision.used
    dim = sharded_dim(spec.placements[mesh_dim])
    if decision.name == "channel_shuffle":
        return dim == 1 and decision.argument("groups") != 1
    group = decision.argument("upscale_factor") ** 2
    return dim == spec.ndim - 3 and any(may_hold(size % group != 0) for size in piece_sizes(spec, dim))
