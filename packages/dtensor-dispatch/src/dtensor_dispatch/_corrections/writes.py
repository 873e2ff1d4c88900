"""Ops that write to an operand which torch first redistributes, so that the write lands in a copy."""

import functools
from typing import Any

import torch

from .. import _torch
from .._engine.ops.effects import written_in
from .._torch import DTensor, decisions
from . import kinds
from .decisions import Decision, Handled, Remedy, with_operands
from .shares import can_take, cannot_hold, moved_exactly, packed, term_for
from .views import after_write_to


def review(decision: Decision) -> Remedy:
    call = decision.schema
    written = dict(written_in(decision.op, call.args_schema, call.kwargs_schema))
    if not written or decision.used is decision.given or torch.Tag.inplace_view in decision.op.tags:
        return None
    positions = [i for i, value in enumerate(decision.schema.args_schema) for _ in decisions.specs_in(value)]
    if len(positions) != len(decision.used):
        return None
    targets = [
        (given, used.placements) if position in written and used.placements != given.placements else None
        for position, given, used in zip(positions, decision.given, decision.used, strict=True)
    ]
    if not any(targets):
        return None
    return Handled(kinds.Kind.LOST_WRITE, functools.partial(_through_copies, targets), warns_if_skipped=True)


def _through_copies(targets: list[Any], op: _torch.Op, args: Any, kwargs: Any) -> Any:
    originals = []

    def copy(tensor: torch.Tensor, change: Any) -> torch.Tensor:
        given, placements = change
        whole = tensor if isinstance(tensor, DTensor) else decisions.wrap(tensor, given)  # implicitly replicated
        if not can_take(spec := _torch.spec_of(whole), decisions.placed(spec, placements)):
            raise cannot_hold(op, spec)
        originals.append((tensor, whole, packed(moved_exactly(whole, placements))))
        return originals[-1][2]

    result = op(*with_operands(args, targets, copy), **kwargs)
    for _, whole, copied in originals:
        store(op, whole, copied)
    return decisions.tree_map_only(DTensor, lambda one: next((a for a, _, b in originals if b is one), one), result)


def store(op: _torch.Op, original: DTensor, value: DTensor, kind: kinds.Kind = kinds.Kind.LOST_WRITE) -> None:
    """Give `original` this value, in the layout and the memory that it has, which its views share."""
    given, wanted = _torch.spec_of(value), _torch.spec_of(original)
    if not can_take(wanted, given):
        raise cannot_hold(op, wanted)
    _torch.local_of(original).copy_(term_for(wanted, _torch.local_of(value), given))
    kinds.note(kind, op)
    after_write_to(op, original)
