"""Holding a derivative against torch's own autograd nodes, on meta tensors."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from ... import _torch
from ..._errors import PlanMismatch
from ..._torch import rules
from .derivatives import Derivative
from .formulas import Step, Value, is_column_major

_verdicts: dict[tuple[object, ...], bool] = {}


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


def agrees_with_torch(derivative: Derivative) -> bool:
    """Each formula is tried once for each way that it may go."""
    for op, step in zip(derivative.ops, derivative.steps, strict=True):
        operands = (value for value in step.arguments if isinstance(value, Value))
        way = op, *_wanted(step, derivative), *(len(one.shape) == 2 and is_column_major(one) for one in operands)
        if way not in _verdicts:
            _verdicts[way] = operator.eq(*_backward_calls(op, step, derivative))
        if not _verdicts[way]:
            return False
    return True


def _wanted(step: Step, derivative: Derivative) -> list[bool]:
    return [isinstance(value, Value) and value.number in derivative.differentiable for value in step.arguments]


def _backward_calls(op: _torch.Op, step: Step, derivative: Derivative) -> tuple[list[str], list[str]]:
    wanted = _wanted(step, derivative)
    values = {
        value.number: _meta_tensor(value).requires_grad_(needs)
        for value, needs in zip(step.arguments, wanted, strict=True)
        if isinstance(value, Value)
    }
    arguments = [values[value.number] if isinstance(value, Value) else value for value in step.arguments]
    arguments = [torch.device("meta") if isinstance(value, torch.device) else value for value in arguments]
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


def _meta_tensor(value: Value) -> torch.Tensor:
    return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="meta")


def _logged(run: Callable[[], object]) -> list[str]:
    with torch.no_grad(), rules.innermost_mode(log := _Log()):
        run()
    return log.calls
