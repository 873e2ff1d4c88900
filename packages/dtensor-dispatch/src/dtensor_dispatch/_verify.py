"""Checking plans against decisions made afresh. No op and no collective runs here."""

from typing import Any

import torch

from . import _crossings, _routes, _specs, _torch
from ._core import Layout, Spec
from ._decisions import Decision, Question
from ._errors import PlanMismatch
from ._propagation import ask_torch


def verify_op(question: Question, replayed: Decision) -> None:
    if replayed.refusal is None:
        _compare(f"{question.signature.op} on {question.arguments}", replayed, ask_torch(question).decision)


def verify_route(source: Spec, target: Layout, mesh: _torch.DeviceMesh, replayed: _routes.Route) -> None:
    _compare(f"the move of {source} to {target}", replayed, _routes.route(source, target, mesh))


def verify_crossing(name: str, arguments: tuple[Any, ...], replayed: _crossings.Crossing) -> None:
    if replayed.refusal is not None:
        return
    with _torch.without_torch_function(), torch.no_grad():
        fresh = getattr(_crossings, name)(*arguments)
        if name == "from_local":  # which only makes a view, so torch's own can run
            local, mesh, placements, shape, stride, _ = arguments
            made = _torch.stock_boundary["from_local"](local, mesh, placements, shape=shape, stride=stride)
            fresh = fresh._replace(output=_specs.identify(made._spec))
    _compare(name, replayed, fresh)


def _compare(call: str, replayed: Any, fresh: Any) -> None:
    sides = zip(replayed._fields, replayed, fresh, strict=True)
    differences = [
        f"  {field}\n    plan:  {ours}\n    torch: {theirs}" for field, ours, theirs in sides if ours != theirs
    ]
    if differences:
        raise PlanMismatch("\n".join([f"the plan for {call} is not what torch decides:", *differences]))
