"""A fused optimizer takes each operand as flat memory, and a redistributed one may keep gaps from its padding."""

import functools
from typing import Any

from .. import _torch
from .._torch import DTensorSpec, decisions
from . import kinds
from .decisions import Decision, Handled, Remedy, with_operands
from .shares import packed
from .sizes import is_uneven, sharded_dim


def review(decision: Decision) -> Remedy:
    pairs = zip(decision.given, decision.used, strict=False)
    targets = [used.placements if _may_get_gaps(given, used) else None for given, used in pairs]
    return Handled(kinds.Kind.MISFIT, functools.partial(_without_gaps, targets)) if any(targets) else None


def _may_get_gaps(given: DTensorSpec, used: DTensorSpec) -> bool:
    return any(
        (dim := sharded_dim(placement)) and is_uneven(spec, dim)
        for has, needs in zip(given.placements, used.placements, strict=True)
        if has != needs and not has.is_replicate()
        for spec, placement in ((given, has), (used, needs))
    )


def _without_gaps(targets: list[Any], op: _torch.Op, args: Any, kwargs: Any) -> Any:
    kinds.note(kinds.Kind.MISFIT, op)
    return op(*with_operands(args, targets, lambda tensor, wanted: packed(decisions.moved(tensor, wanted))), **kwargs)
