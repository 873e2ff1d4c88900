"""Entering a compiled function without Dynamo's frame evaluation.

A call goes directly only when all that torch's entry would do is to start a step, find the cache entry
whose guards pass, and run its bytecode. Every other call is passed to torch's entry, before any side effect.
"""

import builtins
import functools
import linecache
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from . import _torch
from ._cache import Cache, cache_of
from ._graph import Generation, Graph, activity, clock
from ._signature import Signature

# Filled in for each signature, because packing and unpacking arguments would cost more than all the checks.
_SOURCE = """\
def compiled(*args, **kwargs):
    if (
        cache.is_open
        and not (
            {needs_frame_evaluation}
        )
        and function.__code__ is cache.code
        and {skip_mark!r} not in function.__dict__
        and (only_forward is None or only_forward())
        and (
            stances[{stance!r}] is cache.stance
            and Generation.current is cache.generation
            and len(scope) == cache.scope_size
            or plain_stance() and cache.refresh()
        )
    ):
        candidates = cache.candidates
        try:
            if {is_positional}:
                {unpack}
            else:
                if bind.__defaults__ is not function.__defaults__ or bind.__kwdefaults__ is not function.__kwdefaults__:
                    bind.__defaults__, bind.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
                {values} = bind({bound}*args, **kwargs)
            variables = {variables}
        except (TypeError, ValueError):  # wrong arguments or an empty cell, for the function itself to raise
            candidates = ()
        for guarded in candidates:
            if not ({is_quiet} or cache.still_has(guarded)):
                break
            if guarded.check(variables):
                if guarded.code is None:
                    break
                if guarded is not candidates[0]:
                    cache.move_to_front(guarded)
                {start_step}
                return {run}({arguments})
    callback = set_eval_frame(None)
    try:
        return entry.through_dynamo(args, kwargs)
    finally:
        set_eval_frame(callback)
"""
_HELPERS = ("stances", "plain_stance", "set_eval_frame")


@dataclass(eq=False)
class Entry:
    """The direct way into one Python function."""

    stock: Callable[..., Any]  # the result of `torch.compile`
    context: Any
    function: types.FunctionType  # whose frame Dynamo compiles
    bound: tuple[Any, ...]  # goes before the caller's arguments
    module_call: _torch.ModuleCall | None  # if `function` is a module's forward
    graphs: "weakref.WeakSet[Graph]" = field(default_factory=weakref.WeakSet)  # compiled during its calls
    cache: Cache = field(init=False)
    _module_class: type = field(init=False)
    _successor: Any = field(init=False, default=None)
    _forward: Any = field(init=False, default=None)  # the way into `function` alone, past the module's hooks

    def __post_init__(self) -> None:
        self.cache = cache_of(self.function, _torch.compiler_of(self.context), _torch.region_of(self.context))
        self._module_class = type(self.module_call and self.module_call.module)

    def stand_in(self) -> Callable[..., Any]:
        """The function to call in place of `stock`."""
        function, signature = self.function, Signature.of(self.cache.code, len(self.bound))
        names = {
            **{name: getattr(_torch, name) for name in _HELPERS},
            **_torch.SOURCE_NAMES,
            "__builtins__": vars(builtins),  # a guard that imports from C looks for it in the calling frame
            "Generation": Generation,
            "FunctionType": types.FunctionType,
            "entry": self,
            "cache": self.cache,
            "only_forward": self.module_call and self.module_call.is_only_forward,
            "function": function,
            "scope": function.__globals__,
            "cells": function.__closure__,
            "owner": self.bound[0] if self.bound else None,
        }
        # Each gets a copy of the code, since Python specialises bytecode for the globals that it runs with.
        code, binder = _generate(signature)
        names["bind"] = types.FunctionType(binder, {})
        compiled = types.FunctionType(code.replace(), names)
        _torch.stand_in_for(self.stock, compiled)
        vars(compiled)["aot_glue_entry"] = self
        return compiled

    def current(self) -> "Entry":
        """This entry, or one for what is called in its stead now.

        A reloader replaces a function's code. FSDP2 gives a module a new class, which transformers gives a `forward`.
        """
        if not self.is_outdated():
            return self
        if self._successor is None or self._successor.aot_glue_entry.is_outdated():
            successor = with_entry(self.stock, self.context) if self.module_call else self.stock
            self._successor = replace(self).stand_in() if successor is self.stock else successor
            self._successor.aot_glue_entry.graphs = self.graphs
        return self._successor.aot_glue_entry  # type: ignore[no-any-return]

    def is_outdated(self) -> bool:
        if self.function.__code__ is not self.cache.code:
            return True
        if self.module_call is None or type(module := self.module_call.module) is self._module_class:
            return False
        return getattr(module.forward, "__func__", None) is not self.function

    def through_dynamo(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.current() is not self:
            return self._successor(*args, **kwargs)
        if self.module_call and self.cache.is_open and (before := self.module_call.fsdp_pre_hook()):
            return self._between_hooks(self.module_call.module, before, args, kwargs)
        start, may_give_up = next(clock), self.cache.is_open and _torch.may_give_up()
        outer, activity.collected = activity.collected, self.graphs
        try:
            return self.stock(*args, **kwargs)
        finally:
            activity.collected = outer
            self.cache.after_dynamo(start, may_give_up)

    def _between_hooks(self, module: Any, before: Any, args: Any, kwargs: Any) -> Any:
        if self._forward is None:
            alone = replace(self, stock=self.context(module.forward), module_call=None)
            self._forward = alone.stand_in()
        args, kwargs = before(module, args, kwargs) or (args, kwargs)
        return _torch.after_forward(module, args, kwargs, self._forward(*args, **kwargs))


def with_entry(stock: Any, context: Any) -> Any:
    """`stock`, the result of `torch.compile`, with a direct entry in front if it can have one."""
    if not isinstance(stock, types.FunctionType) or _torch.surrounds_calls(context):
        return stock
    target = _torch.wrapped_by(stock)
    if (call := _torch.module_call(target)) is not None:
        # Calling a module that has no hooks is calling its forward, which is the frame that Dynamo compiles.
        target = call.module.forward
    function, bound = (target.__func__, (target.__self__,)) if isinstance(target, types.MethodType) else (target, ())
    if not isinstance(function, types.FunctionType):
        return stock
    return Entry(stock, context, function, bound, call).stand_in()


@functools.lru_cache(maxsize=256)
def _generate(signature: Signature) -> tuple[types.CodeType, types.CodeType]:
    """The code of the stand-in, and of the function that binds its arguments."""
    source = _SOURCE.format(
        needs_frame_evaluation="\n            or ".join(_torch.NEEDS_FRAME_EVALUATION),
        is_quiet=_torch.CacheWatch.IS_QUIET.format(watch="guarded.watch"),
        start_step=_torch.START_STEP,
        skip_mark=_torch.SKIP_MARK,
        stance=_torch.STANCE,
        is_positional=signature.is_positional(),
        unpack=signature.unpack(),
        values=signature.values(),
        bound="owner, " * signature.bound,
        variables=signature.variables(),
        run="FunctionType(guarded.code, scope, None, None, cells)" if signature.free else "guarded.run",
        arguments=signature.arguments(),
    )
    filename = f"<aot-glue entry {next(clock)} {id(source):x}>"
    names: dict[str, Any] = {}
    exec(compile(f"{source}{signature.binder()}\n", filename, "exec"), names)
    code = names["compiled"].__code__
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    weakref.finalize(code, linecache.cache.pop, filename, None)
    return code, names["bind"].__code__
