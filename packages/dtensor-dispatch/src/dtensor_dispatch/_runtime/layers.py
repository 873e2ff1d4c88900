"""The code by which the loop recognises a layer: a module whose only hooks are those of torch's parallel styles.

The loop runs its own version of these functions. One that is not the function we know is left out, and so runs as it
is. Removable once torch calls a module with hooks, and the hooks of its styles, without Python.
"""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from functools import partial as Bound
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.distributed.tensor import distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
)

from .. import _torch
from . import bypassed

if TYPE_CHECKING:
    from ..native._native import Loop

__all__ = ["AnyCallable", "Bound", "PrepareModuleInput", "PrepareModuleOutput", "patches", "roles"]

_STYLES = (ColwiseParallel, RowwiseParallel, SequenceParallel, PrepareModuleInput, PrepareModuleOutput)


class AnyCallable:
    """Its `tp_call` slot holds the function that Python gives every class with a `__call__`."""

    def __call__(self) -> None: ...


def roles() -> Iterator[tuple[str | None, list[types.CodeType]]]:
    """In the order of `Role` in native/layers/hooks.pxi: the name that calls are counted under, and the code."""
    yield None, _code(nn.Module, _torch.WRAPPED_CALL)
    yield None, _code(nn.Module, _torch.CALL_IMPL)
    yield None, _code(nn.Module, "__getattr__")
    yield None, [code for code in _code(nn.Linear, "forward") if code.co_names == ("F", "linear", "weight", "bias")]
    yield None, _hooks_in(distribute_module, "input_fn") + _hooks_in(distribute_module, "output_fn")
    for style in (ColwiseParallel, RowwiseParallel, SequenceParallel):
        for name in _torch.STYLE_FUNCTIONS:
            yield style.__name__, _code(style, name)
    for owner, method in zip(
        (PrepareModuleInput, PrepareModuleInput, PrepareModuleOutput),
        (*_torch.PREPARE_INPUT_METHODS[:2], *_torch.PREPARE_OUTPUT_METHODS),
        strict=True,
    ):
        hooks = _hooks_in(getattr(owner, _torch.APPLY_STYLE), "self")
        yield owner.__name__, [code for code in hooks if code.co_names == (method,)]


def patches(loop: "Loop") -> Iterator[_torch.Patch]:
    """So that the loop also hears of classes that are defined after `enable()`."""

    def taking_over(apply: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(apply)
        def applied(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(module, nn.Module):
                loop.take_over_calls(type(module), True)
            return apply(self, module, *args, **kwargs)

        return applied

    for style in _STYLES:
        yield style, _torch.APPLY_STYLE, taking_over(getattr(style, _torch.APPLY_STYLE))


def _code(owner: type, name: str) -> list[types.CodeType]:
    found = vars(owner).get(name)
    return [] if bypassed.is_patch(name, found) else [bypassed.function_in(found).__code__]


def _hooks_in(function: Callable[..., Any], calls: str) -> list[types.CodeType]:
    """The lambdas of a function that close over a mesh and then `calls`."""
    function = inspect.unwrap(function)
    if bypassed.is_patch(getattr(function, "__name__", ""), function):
        return []
    inner = [code for code in function.__code__.co_consts if isinstance(code, types.CodeType)]
    return [code for code in inner if code.co_name == "<lambda>" and code.co_freevars == ("device_mesh", calls)]
