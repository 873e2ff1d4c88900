"""Calls that torch's caches take for one, although they need different decisions. A plan's key tells them apart.

A rank that reused the wrong decision would make other collectives than one that has the loop.
"""

import functools
from collections.abc import Callable
from typing import Any

from .. import _torch
from .._torch import DTensorSpec, decisions
from .._torch.frames import hidden_from_dynamo
from . import results
from .decisions import Decision, Remedy

_originals: dict[tuple[int, _torch.Op], Any] = {}  # what torch's tables had for each op that now has `dtype` in its key


def review(decision: Decision) -> Remedy:
    """A scalar tensor is added to a partial sum in shares, and a number cannot be. Both have one key in C++."""
    if not any(one.is_partial() for spec in decision.given for one in spec.placements):
        return None
    is_scalar = (not isinstance(value, DTensorSpec) or not value.ndim for value in decision.schema.args_schema[:2])
    is_partial = (
        any(one.is_partial() for one in getattr(value, "placements", ())) for value in decision.schema.args_schema
    )
    return (
        results.by_schema(decision) if any(a and not b for a, b in zip(is_scalar, is_partial, strict=False)) else None
    )


def telling_groups_apart(stock: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    """Meshes over the same ranks are equal, so a cached result would lie on the first, whose groups may be gone."""

    def equals(self: DTensorSpec, other: Any) -> bool:
        return stock(self, other) and (self.mesh is other.mesh or decisions.have_same_groups(self.mesh, other.mesh))

    return equals


@hidden_from_dynamo
def add_dtype(op: _torch.Op) -> bool:
    """Have torch key this op's calls on their `dtype=`. Return whether that is new."""
    if not _takes_dtype(op):
        return False
    tables = decisions.KEY_TABLES
    place = next((place for place, table in enumerate(tables) if tables[place].get(op) is not None), 0)
    before = tables[place].get(op)
    if before is not None and "dtype" in (before.static_kwargkey or ()):
        return False
    _originals[place, op], tables[place][op] = before, decisions.keyed_by(before, "dtype")
    return True


@functools.cache
def _takes_dtype(op: _torch.Op) -> bool:
    return op.namespace == "aten" and any(
        one.kwarg_only and one.name == "dtype" for one in _torch.schema_of(op).arguments
    )


def forget() -> None:
    while _originals:
        (place, op), before = _originals.popitem()
        decisions.KEY_TABLES[place].pop(op, None)
        decisions.KEY_TABLES[place].update({} if before is None else {op: before})
