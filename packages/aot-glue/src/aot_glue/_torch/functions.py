"""The autograd function that AOTAutograd makes for a graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import steps
from .base import VERSION, C, closure_of, like
from .frames import never_compile

# Of its context.
SAVED_UNCHECKED, EXTERNAL_OBJECTS = "_tensors_no_vc_check", "_external_objects"

# torch._check runs an import each time, even for a condition that holds.
TORCH_WITH_QUICK_CHECKS = like(
    torch,
    _C=C,
    _check=lambda holds, message: holds is True or torch._check(holds, message),
    are_deterministic_algorithms_enabled=C._get_deterministic_algorithms,
)

Backward = Callable[[Any, Any], Any]  # takes the context, and the gradients as one sequence


class FunctionParts(NamedTuple):
    finalize: Any  # makes the forward's outputs of the graph's results; None if it was not found
    prologue: Any  # makes the backward graph's arguments
    epilogue: Any  # makes gradients of its results
    settings: dict[str, Any]


def function_parts(function: Any) -> FunctionParts:
    settings = closure_of(function._backward_impl)
    if VERSION < (2, 13):
        return FunctionParts(steps.finalize(function), steps.prologue(function), steps.epilogue(function), settings)
    finalize = getattr(closure_of(function.forward).get("forward_epilogue"), "finalize", None)
    return FunctionParts(finalize, function._bw_prologue_fn, function._bw_epilogue_fn, settings)


def replace_backward(function: Any, replace: Callable[[Backward], Backward]) -> None:
    """Have autograd call `replace(stock)` for the function's nodes, in place of `stock`."""
    node_class = function._backward_cls
    if VERSION >= (2, 13):
        node_class.apply_boxed = replace(node_class.apply_boxed)
        return

    # Before that, autograd passes each gradient as an argument.
    def stock(ctx: Any, grads: Any) -> Any:
        return stock_apply(ctx, *grads)

    def apply(ctx: Any, *grads: Any) -> Any:
        return backward(ctx, grads)

    never_compile(stock)
    never_compile(apply)
    stock_apply, backward = node_class.apply, replace(stock)
    node_class.apply = apply


def native_apply(function_class: Any) -> Any:
    return vars(C._FunctionBase)["apply"].__get__(None, function_class)
