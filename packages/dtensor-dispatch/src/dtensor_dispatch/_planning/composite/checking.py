"""Holding a derivative against torch's own autograd nodes, on meta tensors."""

from collections.abc import Callable
from typing import Any

import torch

from ... import _torch
from ..._errors import PlanMismatch
from .derivatives import Derivative
from .formulas import Step, Value


class _Log(_torch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.detach.default:  # which is how a node unpacks a saved result
            shown = [(tuple(arg.shape), arg.stride()) if isinstance(arg, torch.Tensor) else arg for arg in args]
            self.calls.append(f"{func}{shown}")
        return func(*args, **(kwargs or {}))


def check(derivative: Derivative) -> None:
    for op, step in zip(derivative.ops, derivative.steps, strict=True):
        ours, theirs = _backward_calls(op, step, derivative)
        if ours != theirs:
            raise PlanMismatch(f"the backward of {op} is not what torch runs:\n  plan:  {ours}\n  torch: {theirs}")


def _backward_calls(op: _torch.Op, step: Step, derivative: Derivative) -> tuple[list[str], list[str]]:
    wanted = [isinstance(value, Value) and value.number in derivative.differentiable for value in step.arguments]
    values = {
        value.number: _like(value).requires_grad_(needs)
        for value, needs in zip(step.arguments, wanted, strict=True)
        if isinstance(value, Value)
    }
    arguments = [values[value.number] if isinstance(value, Value) else value for value in step.arguments]
    if _torch.schema_of(op).is_mutable:  # which autograd does not allow on a leaf
        arguments[0] = arguments[0].clone()
    parameters = _torch.schema_of(op).arguments
    keywords = {one.name: value for one, value in zip(parameters, arguments, strict=True) if one.kwarg_only}
    results = op(*arguments[: len(arguments) - len(keywords)], **keywords)
    results = results if isinstance(results, tuple) else (results,)
    values.update(zip(step.results, results, strict=True))
    saved = {number: tensor for number, tensor in values.items() if number in derivative.saved}
    grad = torch.empty(results[0].shape, dtype=results[0].dtype, device="meta")
    return _logged(lambda: step.formula(step, grad, saved, wanted)), _logged(lambda: results[0].grad_fn(grad))


def _like(value: Value) -> torch.Tensor:
    return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="meta")


def _logged(run: Callable[[], object]) -> list[str]:
    with torch.no_grad(), _Log() as log:
        run()
    return log.calls  # type: ignore[no-any-return]
