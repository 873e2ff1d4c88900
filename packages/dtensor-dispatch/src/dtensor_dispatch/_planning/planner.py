"""Everything that the native loop calls in Python to get a plan. It binds these methods once, at install."""

import functools
import time
from collections.abc import Callable
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import torch

from .. import _torch
from .._core import Spec
from . import failures, prices, specs, verify
from .boundary import calls, redistribute, routes
from .boundary.calls import BoundaryCall
from .composite import checking, derivatives
from .composite.derivatives import CompositeCall, Derivative
from .lru import Lru
from .ops import handlers, shared_masks, signatures, stacks
from .ops.propagation import ask_torch
from .records import (
    BoundaryAnswer,
    BoundaryPlan,
    OpAnswer,
    OpCall,
    OpPlan,
    RedistributePlan,
    Redistribution,
    Signature,
    SpecFields,
)
from .shapes import templates
from .shapes.templates import ShapeClass

P = ParamSpec("P")
R = TypeVar("R")


class DerivativeAnswer(NamedTuple):
    derivative: Derivative
    saved_fields: tuple[SpecFields, ...]


class CallRecords:
    """The records that the loop makes to describe a call."""

    OpCall = OpCall
    Redistribution = Redistribution
    FromLocalCall = calls.FromLocalCall
    ToLocalCall = calls.ToLocalCall
    RedistributeCall = calls.RedistributeCall
    BackwardCall = calls.BackwardCall
    Part = derivatives.Part
    CompositeCall = CompositeCall


def _timed(method: Callable[Concatenate["Planner", P], R]) -> Callable[Concatenate["Planner", P], R]:
    @functools.wraps(method)
    def call(self: "Planner", /, *args: P.args, **kwargs: P.kwargs) -> R:
        began = time.perf_counter()
        try:
            return method(self, *args, **kwargs)
        finally:
            self.seconds += time.perf_counter() - began

    return call


class Planner:
    """The loop owns the plans, the specs and the templates. The planner keeps only what it needs itself."""

    records = CallRecords

    def __init__(self, on_plan: Callable[[], None]) -> None:
        self._on_plan = on_plan
        self.seconds, self.verified = 0.0, 0
        self._stack_pairs: Lru[OpPlan] = Lru()
        self._boundary_layouts: Lru[bool] = Lru()

    @_timed
    def signature(self, name: str, overload: str) -> Signature | None:
        """None for an op that Python has no name for."""
        return signatures.signature(name, overload)

    def identify(self, torch_spec: _torch.DTensorSpec) -> Spec | str:
        """The core value of a spec, or the reason why calls that use it fall back."""
        return specs.identify(torch_spec)

    def identify_plain(self, tensor: torch.Tensor, mesh: _torch.DeviceMesh) -> Spec:
        """A plain operand counts as replicated."""
        return specs.replicated_spec(tensor, mesh)

    @_timed
    def plan_op(self, call: OpCall, shape_class: ShapeClass | None, outputs: list[Spec | None] | None) -> OpAnswer:
        """`outputs` is given if a template knows their shapes, but not whether its strategy is still the cheapest."""
        self._on_plan()
        template, asked_torch = None, True
        if not call.meshes:
            plan = OpPlan(fallback_reason="some places in the lists hold no DTensor")
        elif stacks.is_long_stack(call):
            plan, asked_torch = stacks.plan_long_stack(call, self._stack_pairs)
        else:
            known = outputs[0] if outputs and call.signature.returns_one_new_tensor else None
            plan, holds_across_sizes = ask_torch(call, known)
            if shape_class is not None and outputs is None:
                template = templates.learn(call, shape_class, plan, holds_across_sizes)
        return OpAnswer(plan, tuple(map(_fields, plan.outputs)), asked_torch, template)

    @_timed
    def plan_boundary(self, call: BoundaryCall) -> BoundaryAnswer:
        with _torch.without_torch_function():
            plan = failures.attempt(call.plan, calls.INVALID)
        if isinstance(plan, failures.Failure):
            return BoundaryAnswer(BoundaryPlan(fallback_reason=plan.reason, cacheable=False), None, False)
        layouts = _layouts(call, plan)
        seen = bool(self._boundary_layouts.get(layouts))
        if not seen:
            self._on_plan()
            self._boundary_layouts.put(layouts, True)
        return BoundaryAnswer(plan, _fields(plan.output), seen)

    @_timed
    def plan_redistribute(
        self, redistribution: Redistribution, mesh: _torch.DeviceMesh
    ) -> tuple[RedistributePlan, bool]:
        """The plan, and whether torch had to be asked."""
        return redistribute.plan(redistribution, mesh)

    def redistribute_on_stock(
        self, redistribution: Redistribution, mesh: _torch.DeviceMesh, local: torch.Tensor, async_op: bool
    ) -> torch.Tensor:
        return redistribute.run_on_stock(redistribution, mesh, local, async_op)

    record_script = staticmethod(redistribute.listen_to_stock)
    listen_to_handler = staticmethod(handlers.listen)

    def verify_handler(self, op: _torch.Op, plan: handlers.HandlerPlan, heard: handlers.HandlerPlan | None) -> None:
        verify.check_handler(op, plan, heard)
        self.verified += 1

    @_timed
    def plan_derivative(self, call: CompositeCall) -> DerivativeAnswer | str:
        """The backward of a composite op, or the reason why it must be taken apart."""
        found = derivatives.plan(call)
        if isinstance(found, str):
            return found
        return DerivativeAnswer(found, tuple(specs.fields_of(call.specs[number]) for number in found.saved))

    def apply_derivative(
        self, derivative: Derivative, grads: dict[int, torch.Tensor], saved: dict[int, torch.Tensor], needed: list[bool]
    ) -> list[torch.Tensor | None]:
        with _torch.without_torch_function():  # which does not see torch's own nodes either
            return derivatives.apply(derivative, grads, saved, needed)

    traced_derivative = staticmethod(derivatives.traced_context)

    def verify_derivative(self, derivative: Derivative) -> None:
        with _torch.without_torch_function():
            checking.check(derivative)
        self.verified += 1

    def verify(self, call: verify.Call, plan: verify.Plan) -> None:
        """Raise `PlanMismatch` unless the plan is what torch decides for `call`."""
        if plan.fallback_reason is None:
            verify.check(call, plan)
            self.verified += 1

    def reset_counts(self) -> None:
        self.seconds, self.verified = 0.0, 0

    def raise_own_bugs(self, on: bool) -> None:
        """Instead of counting them as fallbacks."""
        failures.raise_own_bugs(on)

    def clear(self) -> None:
        self._stack_pairs.clear()
        self._boundary_layouts.clear()
        prices.known.clear()
        routes.known.clear()
        shared_masks.forget()

    def set_limit(self, limit: int) -> None:
        self._stack_pairs.set_limit(limit)
        self._boundary_layouts.set_limit(limit)
        prices.known.set_limit(limit)
        routes.known.set_limit(limit)


def _fields(spec: Spec | None) -> SpecFields | None:
    return None if spec is None else specs.fields_of(spec)


def _layouts(call: BoundaryCall, plan: BoundaryPlan) -> tuple[object, ...]:
    """What a boundary plan has in common with those for other sizes."""
    kind = type(call.backward) if isinstance(call, calls.BackwardCall) else type(call)
    source, target = plan.redistribution or (None, None)
    return kind, source and source.layout, target, plan.output and plan.output.layout
