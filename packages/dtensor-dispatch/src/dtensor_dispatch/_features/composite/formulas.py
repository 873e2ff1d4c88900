"""For each part that a composite op may have, the ops that torch's autograd node for it runs, in the same order."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch

# By their ops rather than as methods, since torch's nodes do not go through a patch of `Tensor` either.
aten: Any = torch.ops.aten
add, cast, multiply, outer = aten.add.Tensor, aten.to.dtype, aten.mul.Tensor, aten.outer.default
t, transpose, mm, bmm, mv = aten.t.default, aten.transpose.int, aten.mm.default, aten.bmm.default, aten.mv.default
scale, power = aten.mul.Scalar, aten.pow.Tensor_Scalar

Saved = Mapping[int, Tensor]
Grads = Sequence[Tensor | None]


class Value(NamedTuple):
    """An operand of a part."""

    number: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class Step(NamedTuple):
    """A part whose result requires grad."""

    formula: Callable[["Step", Tensor, Saved, Sequence[bool]], Grads]
    arguments: tuple[Any, ...]  # with a Value for each operand
    results: tuple[int, ...]  # only the first has a gradient


def _unchanged(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    return (grad,)


def _t(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    return (t(grad),)


def _transpose(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    return (transpose(grad, step.arguments[1], step.arguments[2]),)


def _view(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    return (aten.reshape.default(grad, step.arguments[0].shape),)


def _expand(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    return (summed_to(grad, step.arguments[0]),)


def _unsqueeze(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    return (aten.squeeze.dim(grad, step.arguments[1]),)


def _squeeze(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    operand, dim = step.arguments
    return (aten.unsqueeze.default(grad, dim) if operand.shape and operand.shape[dim] == 1 else grad,)


def _cast(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    return (aten.to.dtype_layout(grad, dtype=step.arguments[0].dtype, layout=grad.layout, device=grad.device),)


def _add(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    return grad, grad


def _multiply(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    left, right = step.arguments
    of_right = multiply(grad, saved[left.number]) if wanted[1] else None
    return multiply(grad, saved[right.number]) if wanted[0] else None, of_right


def _power(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    base, exponent = step.arguments
    return (multiply(grad, scale(power(saved[base.number], exponent - 1.0), exponent * 1.0)),)


def _rsqrt(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    cubed = power(saved[step.results[0]], 3)
    return (multiply(scale(grad, -0.5), cubed),)


def _mean(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    shape, count = step.arguments[0].shape, math.prod([step.arguments[0].shape[dim] for dim in step.arguments[1]])
    if _torch.MEAN_BACKWARD_DIVIDES_FIRST:
        return (aten.expand.default(aten.div.Scalar(grad, count), shape),)
    return (aten.div.Scalar(aten.expand.default(grad, shape), count),)


def _mm(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    left, right = step.arguments
    of_right = _of_right_factor(grad, saved[left.number], right) if wanted[1] else None
    return _of_left_factor(grad, left, saved[right.number]) if wanted[0] else None, of_right


def _addmm(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    left, right = step.arguments[1:3]
    return (
        grad if wanted[0] else None,
        _of_left_factor(grad, left, saved[right.number]) if wanted[1] else None,
        _of_right_factor(grad, saved[left.number], right) if wanted[2] else None,
    )


def _bmm(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    left, right = step.arguments
    of_right = bmm(transpose(saved[left.number], 1, 2), grad) if wanted[1] else None
    return bmm(grad, transpose(saved[right.number], 1, 2)) if wanted[0] else None, of_right


def _mv(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    matrix, vector = step.arguments
    return (
        outer(grad, saved[vector.number]) if wanted[0] else None,
        mv(t(saved[matrix.number]), grad) if wanted[1] else None,
    )


def _dot(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    left, right = step.arguments
    return multiply(grad, saved[right.number]) if wanted[0] else None, multiply(grad, saved[left.number]) if wanted[
        1
    ] else None


def _layer_norm(step: Step, grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Grads:
    operand, shape, weight, bias, _ = step.arguments
    weight, bias = (None if value is None else saved[value.number] for value in (weight, bias))
    mean, inverse_deviation = saved[step.results[1]], saved[step.results[2]]
    mask = [wanted[0], wanted[2], wanted[3]]
    found = aten.native_layer_norm_backward.default(
        grad, saved[operand.number], shape, mean, inverse_deviation, weight, bias, mask
    )
    return found[0], None, found[1], found[2]


def _of_left_factor(grad: Tensor, left: Value, right: Tensor) -> Any:
    return t(mm(right, t(grad))) if is_column_major(left) else mm(grad, t(right))


def _of_right_factor(grad: Tensor, left: Tensor, right: Value) -> Any:
    return t(mm(t(grad), left)) if is_column_major(right) else mm(t(left), grad)


def is_column_major(matrix: Value) -> bool:
    """If so, torch makes its gradient column-major too."""
    return matrix.stride[0] == 1 and matrix.stride[1] == matrix.shape[0]


def summed_to(grad: Tensor, operand: Value) -> Any:
    """The gradient of an operand that was broadcast."""
    return grad if tuple(grad.shape) == operand.shape else aten.sum_to_size.default(grad, operand.shape)


FORMULAS: dict[_torch.Op, Callable[[Step, Tensor, Saved, Sequence[bool]], Grads]] = {
    aten.clone.default: _unchanged,
    aten.t.default: _t,
    aten.transpose.int: _transpose,
    aten.view.default: _view,
    _torch.unsafe_view: _view,
    aten.expand.default: _expand,
    aten.unsqueeze.default: _unsqueeze,
    aten.squeeze.dim: _squeeze,
    aten.squeeze_.dim: _squeeze,
    aten._to_copy.default: _cast,
    add: _add,
    aten.add_.Tensor: _add,
    aten.add_.Scalar: _unchanged,
    multiply: _multiply,
    power: _power,
    aten.rsqrt.default: _rsqrt,
    aten.mean.dim: _mean,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
    aten.mv.default: _mv,
    aten.dot.default: _dot,
    aten.native_layer_norm.default: _layer_norm,
}


def saved_by(step: Step, requires_grad: Sequence[bool]) -> list[int]:
    """The values that torch's node keeps for the backward."""
    if step.formula is _layer_norm:
        return [*(value.number for value in step.arguments if isinstance(value, Value)), *step.results[1:]]
    if step.formula in (_power, _rsqrt):
        return [step.arguments[0].number if step.formula is _power else step.results[0]]
    if step.formula not in (_multiply, _mm, _addmm, _bmm, _mv, _dot):
        return []
    left, right = (1, 2) if step.formula is _addmm else (0, 1)
    return [step.arguments[one].number for one, other in ((left, right), (right, left)) if requires_grad[other]]


def covers(step: Step) -> bool:
    """Whether the formula holds for these arguments."""
    if step.formula is _addmm:
        return step.arguments[3:] == (1, 1)
    if step.formula in (_add, _multiply):
        return isinstance(step.arguments[1], Value) and step.arguments[2:] in ((), (1,))
    if step.formula is _power:
        return bool(step.arguments[1] == 2)
    if step.formula is _mean:
        return bool(step.arguments[1]) and step.arguments[2:] == (True, None)
    return step.formula is not _layer_norm or min(step.results) >= 0
