"""All-gather extensions, whose signature FSDP2 works out for each gather. Removable once it keeps that."""

import inspect
import types
import weakref
from typing import Any


class RememberingInspect:
    """Takes the place of the module `inspect`, for FSDP2's parameters alone."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Any, tuple[Any, inspect.Signature]] = weakref.WeakKeyDictionary()

    def signature(self, target: Any, **options: Any) -> inspect.Signature:
        function = getattr(target, "__func__", None)
        if options or type(function) is not types.FunctionType:
            return inspect.signature(target, **options)
        known = self._known.get(function)
        if known is None or known[0] is not function.__code__:
            known = self._known[function] = function.__code__, inspect.signature(target)
        return known[1]

    def __getattr__(self, name: str) -> Any:
        return getattr(inspect, name)
