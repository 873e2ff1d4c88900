"""Ops with no rule, whose strategies torch lists in the order of a set, and takes the first of the cheapest.

The hash of a partial placement is that of a string, which differs between processes. So ranks could each reduce another
operand.
"""

from collections.abc import Callable
from typing import Any

from .. import _torch
from .._torch.frames import hidden_from_dynamo
from . import kinds


def in_one_order(list_candidates: Callable[[_torch.OpSchema], list[Any]]) -> Any:
    @hidden_from_dynamo
    def call(schema: _torch.OpSchema) -> list[Any]:
        candidates = list_candidates(schema)
        if not kinds.is_on(kinds.Kind.TIE) or not any(
            isinstance(placement, _torch.Partial) for line in candidates for placement in line
        ):
            return candidates
        kinds.note(kinds.Kind.TIE, schema.op)
        return sorted(candidates, key=lambda line: list(map(_place_in_order, line)))

    return call


def _place_in_order(placement: Any) -> tuple[bool, bool, str]:
    """Shards, `Replicate` and then partials, since a write to a partial result may raise where some seeds run."""
    return isinstance(placement, _torch.Partial), placement == _torch.REPLICATE, repr(placement)
