"""What native code calls in Python for the backward of a composite op."""

from typing import NamedTuple

from torch import Tensor

from ... import _torch
from ..._engine import planner, specs, tally
from ..._engine.records import SpecFields
from ..._reasons import Reason
from . import checking, derivatives
from .derivatives import CompositeCall, Derivative, Part, traced_context

__all__ = ["Part", "traced_context"]


class DerivativeAnswer(NamedTuple):
    derivative: Derivative
    saved_fields: tuple[SpecFields, ...]


@planner.timed
def plan_derivative(call: CompositeCall, verifying: bool) -> DerivativeAnswer | Reason:
    """Or why the op must be taken apart. Under `verify`, a formula that differs from torch's is an error instead."""
    found = derivatives.plan(call)
    with _torch.without_torch_function():
        if found is None or not (verifying or checking.agrees_with_torch(found)):
            return Reason.NO_FORMULA
    return DerivativeAnswer(found, tuple(specs.fields_of(call.specs[number]) for number in found.saved))


def apply_derivative(
    derivative: Derivative, grads: dict[int, Tensor], saved: dict[int, Tensor], needed: list[bool]
) -> list[Tensor | None]:
    with _torch.without_torch_function():  # which does not see torch's own nodes either
        return derivatives.apply(derivative, grads, saved, needed)


def verify_derivative(derivative: Derivative) -> None:
    with _torch.without_torch_function():
        checking.check(derivative)
    tally.verified += 1
