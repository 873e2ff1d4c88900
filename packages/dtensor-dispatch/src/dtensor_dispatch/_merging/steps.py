"""Reducing the partial gradients around an optimizer's step, and around clipping."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._corrections import hooks
from .._patching.fingerprint import places
from .._patching.patches import Patches
from .._torch.frames import hidden_from_dynamo
from . import buckets

CLIPPING = places("torch.nn.utils.clip_grad", "_get_total_norm _clip_grads_with_norm_ clip_grad_value_")

_reduced: "weakref.WeakKeyDictionary[Any, list[buckets.Reduced]]" = weakref.WeakKeyDictionary()  # by optimizer


def install(patches: Patches) -> None:
    patches.on_undo(register_optimizer_step_pre_hook(_before_step).remove)
    patches.on_undo(register_optimizer_step_post_hook(_after_step).remove)
    for place, ours in zip(CLIPPING, (_measuring, _clipping, _clipping), strict=True):
        hooks.swap_traced_code(patches, place, ours)


@hidden_from_dynamo
def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return None
    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": functools.partial(_reducing_after, closure, optimizer)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], functools.partial(_reducing_after, args[1], optimizer), *args[2:]), kwargs
    return _reduce(optimizer)


@hidden_from_dynamo
def _after_step(optimizer: Any, *_: Any) -> None:
    """Nothing is remembered of the gradients, since a CUDA graph may write the next ones unseen."""
    if not torch.compiler.is_compiling():
        buckets.put_back(_reduced.pop(optimizer, []), remembers=False)


def _reducing_after(closure: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    _after_step(optimizer)
    loss = closure(*args, **kwargs)
    _reduce(optimizer)
    return loss


@hidden_from_dynamo
def _reduce(optimizer: Any) -> None:
    # A step may call that of its base class, or may have raised.
    buckets.put_back(_reduced.pop(optimizer, []), remembers=True)
    gradients = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
    _reduced[optimizer] = buckets.reduce(gradients, trusts_earlier=True)


def _measuring(stock: Callable[..., Any], _: int, args: Any, kwargs: Any) -> Any:
    """It trusts no earlier reduction, since that may have been for a step that was skipped."""
    tensors, args, kwargs = _first_as_list("tensors", args, kwargs)
    return _while_reduced(tensors, False, stock, args, kwargs)


def _clipping(stock: Callable[..., Any], _: int, args: Any, kwargs: Any) -> Any:
    parameters, args, kwargs = _first_as_list("parameters", args, kwargs)
    follows_norm = stock.__code__.co_name != "clip_grad_value_"
    return _while_reduced([getattr(one, "grad", None) for one in parameters], follows_norm, stock, args, kwargs)


def _first_as_list(name: str, args: Any, kwargs: Any) -> tuple[list[Any], Any, Any]:
    """And the arguments, with a generator replaced by that list. An empty one stays, for torch to warn of."""
    given = args[0] if args else kwargs.get(name, [])
    values = [given] if isinstance(given, torch.Tensor) else list(given)
    if not values:
        return values, args, kwargs
    return (values, (values, *args[1:]), kwargs) if args else (values, args, kwargs | {name: values})


def _while_reduced(gradients: list[Any], trusts_earlier: bool, read: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return read(*args, **kwargs)
    reduced = buckets.reduce(gradients, trusts_earlier)
    try:
        return read(*args, **kwargs)
    finally:
        buckets.put_back(reduced, remembers=True)
