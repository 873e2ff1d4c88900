"""What calling an `nn.Module` does besides calling its `forward`."""

import types
from collections.abc import Callable
from typing import Any

import torch

from .base import is_from

_has_global_hooks: Any = torch.nn.modules.module._has_any_global_hook


def has_hooks(module: torch.nn.Module) -> object:
    return (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _has_global_hooks()
    )


def module_called_by(target: Any) -> Any:
    """The module, if `target` is its `__call__` as torch wrote it. Otherwise None."""
    is_call = isinstance(target, types.MethodType) and is_from(
        torch.nn.modules.module, "_wrapped_call_impl", target.__func__
    )
    return target.__self__ if is_call else None


def forward_only_check(module: Any) -> Callable[[], bool]:
    """A function that says whether calling `module` is just calling the `forward` that it has now."""
    forward, call = module.forward, module._call_impl
    is_stock = is_from(torch.nn.modules.module, "_call_impl", getattr(call, "__func__", None))
    if not is_stock or call.__self__ is not module:
        return lambda: False
    # Reading the attributes anew sees a change on the instance, on a class, or of the class.
    return lambda: (
        module._compiled_call_impl is None
        and call == module._call_impl
        and forward == module.forward
        and not has_hooks(module)
    )
