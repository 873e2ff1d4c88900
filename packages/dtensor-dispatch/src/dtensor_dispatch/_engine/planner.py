"""Everything that the engine's native code calls in Python to get a plan, and the records that it asks with."""

import functools
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch.distributed as dist

from .. import _torch
from .._core import Spec
from .._reasons import Reason
from .._torch.frames import frame_at
from . import failures, specs, tally, verify
from .boundary.calls import BackwardCall, BoundaryCall, FromLocalCall, RedistributeCall, ToLocalCall
from .collectives import redistribute
from .features import SHAPES
from .lru import Lru
from .ops import draws, signatures, stacks
from .ops.propagation import ask_torch
from .records import BoundaryAnswer, BoundaryPlan, OpAnswer, OpCall, OpPlan, Redistribution, SpecFields
from .shapes import templates

__all__ = ["FromLocalCall", "RedistributeCall", "Redistribution", "ToLocalCall", "draws", "frame_at"]

P = ParamSpec("P")
R = TypeVar("R")

_boundary_layouts: Lru[bool] = Lru()


def timed(method: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        began = time.perf_counter()
        try:
            return method(*args, **kwargs)
        finally:
            tally.seconds += time.perf_counter() - began

    return call


identify, identify_plain = specs.identify, specs.replicated_spec
signature, plan_redistribute = timed(signatures.signature), timed(redistribute.plan)
redistribute_on_stock, listen_to_stock = redistribute.run_on_stock, redistribute.listen_to_stock


@timed
def plan_op(call: OpCall, shape_class: templates.ShapeClass | None, outputs: list[Spec | None] | None) -> OpAnswer:
    """`outputs` is given if a template knows their shapes, but not whether its strategy is still the cheapest."""
    _note_rank()
    template, asked_torch = None, True
    if not call.meshes:
        plan = OpPlan(fallback_reason=Reason.ODD_LISTS)
    elif stacks.is_long_stack(call) and SHAPES.holds():
        plan, asked_torch = stacks.plan_long_stack(call)
    else:
        known = outputs[0] if outputs and call.signature.returns_one_new_tensor else None
        plan, holds_across_sizes = ask_torch(call, known)
        if shape_class is not None and outputs is None and SHAPES.holds():
            template = templates.learn(call, shape_class, plan, holds_across_sizes)
    return OpAnswer(plan, tuple(map(_fields, plan.outputs)), asked_torch, template)


@timed
def plan_boundary(call: BoundaryCall) -> BoundaryAnswer:
    with _torch.without_torch_function():
        plan = failures.attempt(call.plan, Reason.INVALID)
    if isinstance(plan, failures.Failure):
        return BoundaryAnswer(BoundaryPlan(fallback_reason=plan.reason, cacheable=False), None, False)
    source, target = plan.redistribution or (None, None)
    kind = type(call.backward) if isinstance(call, BackwardCall) else type(call)
    layouts: object = kind, source and source.layout, target, plan.output and plan.output.layout
    only_sizes_are_new = bool(_boundary_layouts.get(layouts))
    if not only_sizes_are_new:
        _note_rank()
        _boundary_layouts.put(layouts, True)
    return BoundaryAnswer(plan, _fields(plan.output), only_sizes_are_new)


def verify_plan(call: verify.Call, plan: verify.Plan) -> None:
    """Raise `PlanMismatch` unless the plan is what torch decides for `call`."""
    if plan.fallback_reason is None:
        verify.check(call, plan)
        tally.verified += 1


def _fields(spec: Spec | None) -> SpecFields | None:
    return None if spec is None else specs.fields_of(spec)


def _note_rank() -> None:
    if (world := dist.group.WORLD) is not None:
        tally.rank = world.rank()
