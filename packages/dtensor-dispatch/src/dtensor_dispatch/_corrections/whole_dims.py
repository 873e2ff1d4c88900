"""Ops that torch runs on each shard alone, although they work across the dimension that is sharded."""

from .._torch import DTensorSpec
from . import kinds
from .decisions import Decision, Remedy, Replicated, Restated
from .sizes import has_symbols, sharded_dim


def review(decision: Decision) -> Remedy:
    return _every_dim_named(decision) or _broadcast_from_one_rank(decision)


def _broadcast_from_one_rank(decision: Decision) -> Remedy:
    """A dimension of size 1 lies on one rank, which alone cannot give the others their parts of a result."""
    if any(map(has_symbols, (*decision.used, *decision.results))):
        return None
    found = [
        mesh_dim
        for mesh_dim in decision.mesh_dims()
        if 1 in _sharded_sizes(decision.used, mesh_dim) and min(_sharded_sizes(decision.results, mesh_dim), default=0) > 1
    ]
    return Replicated(kinds.Kind.SPLIT, found) if found else None


def _sharded_sizes(specs: list[DTensorSpec], mesh_dim: int) -> list[int]:
    return [spec.shape[dim] for spec in specs if (dim := sharded_dim(spec.placements[mesh_dim])) is not None]


def _every_dim_named(decision: Decision) -> Remedy:
    """To most reductions an empty list means every dimension, and to their rules, none. `amax`'s gradient has one."""
    dims, spec = decision.argument("dim"), decision.given[0]
    if not isinstance(dims, list | tuple) or dims or not spec.ndim or not decision.is_given("dim"):
        return None
    if not decision.results or not all(type(size) is int and size == 1 for size in decision.results[0].shape):
        return None
    return Restated(kinds.Kind.SPLIT, "dim", list(range(spec.ndim)))
