"""Ops that take one rank's term of a partial tensor for its value."""

from typing import Any

from .. import _torch
from .._torch import decisions
from . import kinds
from .decisions import Decision, Handled, Remedy
from .shares import holds_sums
from .views import write_back_one


def review(decision: Decision) -> Remedy:
    if decision.op is decisions.read_number:
        [spec] = decision.given
        is_share = any(not spec.placements[dim].is_replicate() for dim in decision.mesh_dims())
        return Handled(kinds.Kind.PARTIAL_NUMBER, _read_share) if is_share else None
    if decision.name in ("fill_", "fill") and _is_sum(decision, decision.used[0]):
        if len(decision.used) == 1 and decision.used is decision.given:
            return Handled(kinds.Kind.PARTIAL, _fill_once)
    return None


def _is_sum(decision: Decision, spec: _torch.DTensorSpec) -> bool:
    return any(spec.placements[dim].is_partial("sum") for dim in decision.mesh_dims())


def _fill_once(op: _torch.Op, args: Any, kwargs: Any) -> Any:
    """One rank takes the value and the others zero, so nothing is sent."""
    tensor, value = args
    spec = _torch.spec_of(tensor)
    local = op(_torch.local_of(tensor), value if holds_sums(spec, range(spec.mesh.ndim)) else 0)
    kinds.note(kinds.Kind.PARTIAL, op)
    if not _torch.schema_of(op).is_mutable:
        return decisions.wrap(local, spec)
    write_back_one(op, tensor)
    return tensor


def _read_share(op: _torch.Op, args: Any, kwargs: Any) -> Any:
    """Programs often log a loss on one rank alone, so reducing it here could hang."""
    [tensor] = args
    message = (
        f"This reads one rank's share of a DTensor with placements {tensor.placements}, not its value. "
        "Call full_tensor() on every rank first, or to_local() if the share is what you want."
    )
    kinds.warn(kinds.Kind.PARTIAL_NUMBER, op, message)
    return op(_torch.local_of(tensor))
