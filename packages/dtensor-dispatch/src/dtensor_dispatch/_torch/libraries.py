"""Hearing when a `torch.library.Library` takes its ops away."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from . import RELEASE


def call_when_op_is_undefined(for_each: Callable[[str], None]) -> None:
    """From now on, pass on the name of each op that a library defined, once that is destroyed."""
    library: Any = torch.library

    def callback(names: Iterable[str]) -> None:
        for name in names:
            for_each(name)

    if RELEASE >= (2, 13):
        clear = library._clear_torch_ops_cache

        @functools.wraps(clear)
        def before_clearing(names: Iterable[str]) -> Any:
            callback(names)
            return clear(names)

        library._clear_torch_ops_cache = before_clearing
    else:
        destroy = library.Library._destroy

        @functools.wraps(destroy)
        def after_destroying(self: Any) -> None:
            destroy(self)
            callback(self._op_defs)

        library.Library._destroy = after_destroying
        _follow_dropped_libraries(callback)


def _follow_dropped_libraries(callback: Callable[[Iterable[str]], None]) -> None:
    """Before 2.13, a library that is only dropped leaves its ops in `torch.ops`, to be taken for their successors."""
    library: Any = torch.library
    finalize = library._del_library

    @functools.wraps(finalize)
    def after_dropping(all_kernels: Any, kernels: Any, all_names: Any, names: set[str], *rest: Any) -> None:
        finalize(all_kernels, kernels, all_names, names, *rest)
        callback(names)
        for name in {overload.partition(".")[0] for overload in names}:
            owner, _, packet = name.partition("::")
            namespace = getattr(torch.ops, owner)
            if packet in vars(namespace) and not torch._C._jit_get_schemas_for_operator(name):
                delattr(namespace, packet)
                namespace._dir.remove(packet)

    library._del_library = after_dropping
    for pending in list(weakref.finalize._registry.values()):  # type: ignore[attr-defined]
        if pending.func is finalize:  # of a library that already exists
            pending.func = after_dropping
