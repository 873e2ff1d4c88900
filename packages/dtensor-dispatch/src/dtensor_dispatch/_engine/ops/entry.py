"""Putting our kernels in front of torch's, and hearing when its rules change."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterable
from typing import Any

from ... import _torch
from ..._patching.patches import Patches
from ..._torch import libraries
from .. import lru, scope

CACHE_CLEARERS = (
    "torch._C:_clear_DTensor_sharding_propagator_cache",
    "torch.distributed.tensor._sharding_prop:LocalLRUCache.cache_clear",
)
_CHANGES = ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update")


def install(patches: Patches) -> None:
    """Removable once torch has a hook for saying that its rules have changed."""
    native = patches.native
    _install_kernels(native)
    for rules in (getattr(_torch.propagator, name) for name in _torch.RULE_TABLES):
        _serve(native, list(rules))
        if type(rules) is dict:  # it stays the same object, since others may hold it
            patches.on_undo(functools.partial(native.set_dict_class, rules, dict))
            native.set_dict_class(rules, _reporting_dict(native))
    for place in CACHE_CLEARERS:
        patches.wrap(place, _also_clearing_ours)
    scope.install(patches)
    patches.on_undo(functools.partial(_remove_callback, native.before_collection))
    gc.callbacks.append(native.before_collection)


@functools.cache
def _install_kernels(native: Any) -> None:
    """For good: the dispatch table cannot change under running threads. While we are off, they pass each call on."""
    for name in _torch.all_op_names():
        if name.startswith(("aten::", "prims::", "_c10d_functional::")):
            native.install_kernel(*name.partition(".")[::2])


@functools.cache
def install_collective_kernels(native: Any) -> None:
    for op in _torch.functional_collectives():
        native.install_collective_kernels(op)


def _serve(native: Any, ops: Iterable[_torch.Op]) -> None:
    for op in ops:
        if op.namespace != "aten":
            _follow_libraries(native)
            native.install_kernel(*op.name().partition(".")[::2])


@functools.cache
def _follow_libraries(native: Any) -> None:
    """Take our kernel off a custom op when its library is destroyed. Like the kernels, this outlasts `disable()`."""
    libraries.call_when_op_is_undefined(lambda name: native.remove_kernel(*name.partition(".")[::2]))


@functools.cache
def _reporting_dict(native: Any) -> type:
    def reporting(name: str) -> Callable[..., Any]:
        def method(self: dict[Any, Any], *args: Any, **kwargs: Any) -> Any:
            known = set(self)
            try:
                return getattr(dict, name)(self, *args, **kwargs)
            finally:
                _serve(native, self.keys() - known)
                lru.clear_all()

        return method

    return type("Rules", (dict,), {"__slots__": (), **{name: reporting(name) for name in _CHANGES}})


def _also_clearing_ours(clear: Callable[..., Any]) -> Callable[..., Any]:
    def both(*args: Any) -> Any:
        lru.clear_all()
        return clear(*args)

    return both


def _remove_callback(callback: Any) -> None:
    with contextlib.suppress(ValueError):
        gc.callbacks.remove(callback)
