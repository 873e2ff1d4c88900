"""Checking plans against what torch decides afresh. No kernel and no collective runs here."""

from typing import Any

import torch

from .. import _torch
from .._errors import PlanMismatch
from .._torch import decisions
from .boundary import rehearsal
from .boundary.calls import BackwardCall, BoundaryCall, FromLocalCall, RedistributeCall, ToLocalCall
from .collectives import redistribute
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
_MOST_DIMS_PRICED = 2  # on a mesh with more, torch takes minutes to price every strategy of a model


def check(call: Call, plan: Any) -> None:
    with decisions.without_modes(), _torch.without_torch_function(), torch.no_grad():
        if isinstance(call, OpCall):
            exhaustive = all(mesh.ndim <= _MOST_DIMS_PRICED for mesh in call.meshes)
            compare(f"{call.signature.op} on {call.arguments}", plan, ask_torch(call, exhaustive=exhaustive)[0])
            return
        if isinstance(call, BoundaryCall):
            name = _BOUNDARY_NAMES[type(call)]
            compare(name, plan, call.plan())
            outcomes = rehearsal.of_boundary(call, plan)
        else:
            redistribution, mesh = call
            name = f"the redistribution of {redistribution.source} to {redistribution.target}"
            compare(name, plan, redistribute.plan(redistribution, mesh, afresh=True)[0])
            outcomes = rehearsal.of_redistribution(redistribution, mesh, plan)
        if outcomes is not None:
            compare(name, *outcomes)


def compare(name: str, replayed: Any, fresh: Any) -> None:
    sides = zip(replayed._fields, replayed, fresh, strict=True)
    differences = [
        f"  {field}\n    plan:  {ours}\n    torch: {theirs}" for field, ours, theirs in sides if ours != theirs
    ]
    if differences:
        raise PlanMismatch("\n".join([f"the plan for {name} is not what torch decides:", *differences]))
