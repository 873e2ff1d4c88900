"""Checking plans against ones made afresh. No op and no collective runs here."""

import torch

from .. import _torch
from .._errors import PlanMismatch
from . import specs
from .boundary import redistribute
from .boundary.calls import BackwardCall, BoundaryCall, FromLocalCall, RedistributeCall, ToLocalCall
from .ops.handlers import HandlerPlan
from .ops.propagation import ask_torch
from .records import BoundaryPlan, OpCall, OpPlan, RedistributePlan, Redistribution

Call = OpCall | BoundaryCall | tuple[Redistribution, _torch.DeviceMesh]
Plan = OpPlan | BoundaryPlan | RedistributePlan
_BOUNDARY_NAMES = {
    FromLocalCall: "from_local",
    ToLocalCall: "to_local",
    RedistributeCall: "redistribute",
    BackwardCall: "backward",
}


def check(call: Call, plan: Plan) -> None:
    if plan.fallback_reason is not None:
        return
    if isinstance(call, OpCall):
        _compare(f"{call.signature.op} on {call.arguments}", plan, ask_torch(call)[0])
    elif isinstance(call, BoundaryCall):
        _compare(_BOUNDARY_NAMES[type(call)], plan, _fresh_boundary_plan(call))
    else:
        redistribution, mesh = call
        name = f"the redistribution of {redistribution.source} to {redistribution.target}"
        _compare(name, plan, redistribute.plan(redistribution, mesh, afresh=True)[0])


def check_handler(op: _torch.Op, plan: HandlerPlan, heard: HandlerPlan | None) -> None:
    """The handler has just run in place of the plan. `heard` is None if its operands shared a tensor."""
    if heard is not None:
        _compare(f"{op} under loss_parallel", plan, heard)


def _fresh_boundary_plan(call: BoundaryCall) -> BoundaryPlan:
    with _torch.without_torch_function(), torch.no_grad():
        plan = call.plan()
        if not isinstance(call, FromLocalCall):
            return plan
        # from_local only makes a view, so torch's own can run.
        from_local = _torch.stock_boundary["from_local"]
        made = from_local(call.local, call.mesh, call.placements, shape=call.shape, stride=call.stride)
        return plan._replace(output=specs.identify(_torch.spec_of(made)))  # type: ignore[arg-type]


def _compare(name: str, replayed: Plan | HandlerPlan, fresh: Plan | HandlerPlan) -> None:
    sides = zip(replayed._fields, replayed, fresh, strict=True)
    differences = [
        f"  {field}\n    plan:  {ours}\n    torch: {theirs}" for field, ours, theirs in sides if ours != theirs
    ]
    if differences:
        raise PlanMismatch("\n".join([f"the plan for {name} is not what torch decides:", *differences]))
