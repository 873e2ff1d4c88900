"""What calling an `nn.Module` does besides calling its `forward`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._torch_places import MODULE_ENTRY
from .base import is_from

IN_PLACE = "_compiled_call_impl"  # the attribute that a module compiled in place calls
_FSDP_STATE = "torch.distributed.fsdp._fully_shard._fsdp_state"
_shared: Any = torch.nn.modules.module
_has_global_hooks = _shared._has_any_global_hook


def has_hooks(module: torch.nn.Module) -> object:
    return (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _has_global_hooks()
    )


def inner_call_of(module: torch.nn.Module) -> Any:
    """What `Module.compile` compiles."""
    return module._call_impl


def after_forward(module: torch.nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
    """`result`, as changed by the forward hooks that apply now, for `forward` may have added some."""
    for key, hook in [*_shared._global_forward_hooks.items(), *module._forward_hooks.items()]:
        takes_kwargs = key in module._forward_hooks_with_kwargs or key in _shared._global_forward_hooks_with_kwargs
        given = (args, kwargs) if takes_kwargs else (args,)
        if (changed := hook(module, *given, result)) is not None:
            result = changed
    return result


class ModuleCall(NamedTuple):
    """Each function says how things stand now, for the `forward` that the module had at first."""

    module: Any
    is_unchanged: Callable[[], bool]
    is_only_forward: Callable[[], bool]
    fsdp_pre_hook: Callable[[], Any]  # None, unless the call is only `forward` between FSDP2's two hooks
    refusal: str | None = None  # why the call is never entered directly, if torch's way of calling has changed


def module_call(target: Any) -> ModuleCall | None:
    """If `target` is a module's `__call__`, or its inner call, as torch wrote it."""
    function: Any = getattr(target, "__func__", None)
    source = torch.nn.modules.module
    if not (is_from(source, "_wrapped_call_impl", function) or is_from(source, "_call_impl", function)):
        return None
    is_inner, module = function.__code__.co_name == "_call_impl", target.__self__
    if refusal := MODULE_ENTRY.why_off():
        return ModuleCall(module, lambda: False, lambda: False, lambda: None, refusal)
    forward, call = module.forward, target if is_inner else module._call_impl
    if not is_from(source, "_call_impl", getattr(call, "__func__", None)) or call.__self__ is not module:
        return ModuleCall(module, lambda: False, lambda: False, lambda: None)

    # Reading the attributes anew sees a change on the instance, on a class, or of the class.
    def is_unchanged() -> bool:
        is_reached = is_inner or (module._compiled_call_impl is None and call == module._call_impl)
        return bool(is_reached and forward == module.forward)

    return ModuleCall(
        module,
        is_unchanged,
        lambda: is_unchanged() and not has_hooks(module),
        lambda: _fsdp_pre_hook(module) if is_unchanged() else None,
    )


def has_hooks_but_fsdps(module: torch.nn.Module) -> bool:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    has_others = any(not _is_fsdps(inspect.unwrap(hook, stop=inspect.ismethod)) for hook in hooks)
    return bool(has_others or module._backward_hooks or module._backward_pre_hooks or _has_global_hooks())


def _is_fsdps(hook: Any) -> bool:
    return type(getattr(hook, "__self__", None)).__module__ == _FSDP_STATE


def _fsdp_pre_hook(module: Any) -> Any:
    """Dynamo compiles neither of FSDP2's hooks, so they need no frame evaluation."""
    before, after = module._forward_pre_hooks, module._forward_hooks
    if len(before) != 1 or len(after) != 1 or len(module._forward_pre_hooks_with_kwargs) != 1:
        return None
    if module._forward_hooks_with_kwargs or module._forward_hooks_always_called:
        return None
    if module._backward_hooks or module._backward_pre_hooks or _has_global_hooks():
        return None
    [pre], [post] = before.values(), after.values()
    state: Any = getattr(pre, "__self__", None)
    is_fsdp = _is_fsdps(pre) and (pre, post) == (state._pre_forward, state._post_forward)
    return pre if is_fsdp and (getattr(torch._dynamo.config, "skip_fsdp_hooks", True)) else None
