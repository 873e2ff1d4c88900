"""Ops that take one rank's term of a partial tensor for its value."""

from typing import Any

from .. import _torch
from .._torch import decisions
from . import kinds
from .decisions import Decision, Handled, Remedy, Replicated, sharded_dim


def review(decision: Decision) -> Remedy:
    if decision.op is decisions.read_number:
        [spec] = decision.given
        is_share = any(not spec.placements[dim].is_replicate() for dim in decision.mesh_dims())
        return Handled(kinds.Kind.PARTIAL_NUMBER, _read_share) if is_share else None
    return None


def _read_share(op: _torch.Op, args: Any, kwargs: Any) -> Any:
    """Programs often log a loss on one rank alone, so reducing it here could hang."""
    [tensor] = args
    message = (
        f"This reads one rank's share of a DTensor with placements {tensor.placements}, not its value. "
        "Call full_tensor() on every rank first, or to_local() if the share is what you want."
    )
    kinds.warn(kinds.Kind.PARTIAL_NUMBER, op, message)
    return op(_torch.local_of(tensor))
