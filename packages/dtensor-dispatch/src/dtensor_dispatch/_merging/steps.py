"""Reducing the partial gradients around an optimizer's step, and around clipping."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._corrections import hooks
from .._patching.fingerprint import places
from .._patching.patches import Patches
from .._torch import DTensor, merging
from .._torch.frames import hidden_from_dynamo
from . import gradients

CLIPPING = places("torch.nn.utils.clip_grad", "_get_total_norm clip_grad_norm_ clip_grad_value_ _clip_grads_with_norm_")


class _Step:
    """One that is running. Its hooks are the innermost, so that the user's own see the gradients as on stock."""

    def __init__(self, optimizer: Any) -> None:
        self._reduced: list[gradients.Reduced] = []
        self._handles = merging.innermost_hooks(optimizer, self._begin, self._finish)

    def end(self, remembers: bool) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._finish(remembers=remembers)

    @hidden_from_dynamo
    def _begin(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": self._reducing_after(closure, optimizer)}
        if len(args) > 1 and callable(args[1]) and "closure" in inspect.signature(type(optimizer).step).parameters:
            return (args[0], self._reducing_after(args[1], optimizer), *args[2:]), kwargs
        return self._reduce(optimizer)

    @hidden_from_dynamo
    def _finish(self, *_: Any, remembers: bool = False) -> None:
        """After a step nothing is remembered, since a CUDA graph may write the next gradients unseen."""
        reduced, self._reduced = self._reduced, []
        gradients.put_back(reduced, remembers)

    def _reduce(self, optimizer: Any) -> None:
        if self._handles:  # else an inner step has taken over
            self._reduced += gradients.reduce(_gradients_of(_parameters_of(optimizer)), trusts_earlier=True)

    def _reducing_after(self, closure: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
        @functools.wraps(closure)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._finish()
            loss = closure(*args, **kwargs)
            self._reduce(optimizer)
            return loss

        return call


class _Running(threading.local):
    step: _Step | None = None


_running = _Running()


def install(patches: Patches) -> None:
    patches.on_undo(_after_step)
    patches.on_undo(register_optimizer_step_pre_hook(_before_step).remove)
    patches.on_undo(register_optimizer_step_post_hook(_after_step).remove)
    # Only the last trusts an earlier reduction, which might otherwise be that of a step that was skipped.
    for place, first in zip(CLIPPING, ("tensors", "parameters", "parameters", "parameters"), strict=True):
        hooks.swap_traced_code(patches, place, functools.partial(_clipping, first, place is CLIPPING[-1]))


@hidden_from_dynamo
def _before_step(optimizer: Any, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    _end_step(remembers=True)  # one that has raised, or that is calling this one
    is_wrapper = any(isinstance(value, torch.optim.Optimizer) for value in vars(optimizer).values())  # it may not step
    if not is_wrapper and any(isinstance(parameter, DTensor) for parameter in _parameters_of(optimizer)):
        _running.step = _Step(optimizer)


@hidden_from_dynamo
def _after_step(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        _end_step(remembers=False)


def _end_step(remembers: bool) -> None:
    step, _running.step = _running.step, None
    if step is not None:
        step.end(remembers)


def _clipping(name: str, trusts_earlier: bool, stock: Callable[..., Any], _: int, args: Any, kwargs: Any) -> Any:
    """`name` is that of the first parameter, which may be a generator."""
    given = args[0] if args else kwargs.get(name, [])
    values = [given] if isinstance(given, torch.Tensor) else list(given)
    if values:  # an empty generator stays, for torch to warn of
        args, kwargs = ((values, *args[1:]), kwargs) if args else (args, kwargs | {name: values})
    if torch.compiler.is_compiling():
        return stock(*args, **kwargs)
    reduced = gradients.reduce(values if name == "tensors" else _gradients_of(values), trusts_earlier)
    try:
        return stock(*args, **kwargs)
    finally:
        gradients.put_back(reduced, remembers=True)


def _parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _gradients_of(parameters: list[Any]) -> list[Any]:
    return [parameter.grad for parameter in parameters if isinstance(parameter, DTensor)]
