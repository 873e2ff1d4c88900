"""Ops that torch runs on each shard alone, although they work across the dimension that is sharded."""

from . import kinds
from .decisions import Decision, Remedy, Restated


def review(decision: Decision) -> Remedy:
    return _every_dim_named(decision)


def _every_dim_named(decision: Decision) -> Remedy:
    """To most reductions an empty list means every dimension, and to their rules, none. `amax`'s gradient has one."""
    dims, spec = decision.argument("dim"), decision.given[0]
    if not isinstance(dims, list | tuple) or dims or not spec.ndim or not decision.is_given("dim"):
        return None
    if not decision.results or not all(type(size) is int and size == 1 for size in decision.results[0].shape):
        return None
    return Restated(kinds.Kind.SPLIT, "dim", list(range(spec.ndim)))
