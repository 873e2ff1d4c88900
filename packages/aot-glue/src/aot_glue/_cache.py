"""What Dynamo has cached for one code object, in a form that can be entered without frame evaluation.

The guards and the bytecode are Dynamo's. Only a function that became one graph is entered
this way: anything else needs Dynamo to see the frames that it calls.
"""

import functools
import math
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from . import _torch
from ._graph import Generation, Graph


class GuardedCode:
    """One entry of Dynamo's cache. Without `code`, a call that passes `check` is left to Dynamo."""

    def __init__(self, entry: _torch.CacheEntry, scope: dict[str, Any], on_drop: Callable[[object], None]) -> None:
        names = [name for name in entry.code.co_names if name.startswith(_torch.GRAPH_PREFIX)]
        wrapper = _torch.innermost_fn(scope.get(names[0])) if len(names) == 1 else None  # type: ignore[arg-type]
        graph = getattr(wrapper, "aot_glue_graph", None)
        self.graph = graph if isinstance(graph, Graph) else None
        self.guards = entry.guards
        self.check: Callable[[dict[str, Any]], bool] = entry.guards.root.check
        self.watch = _torch.CacheWatch(entry.guards, self.graph.frame_state if self.graph else {})
        # This frees the graph early. It cannot stand in for the watch: a profiler or a hook may keep the bytecode.
        self.original = weakref.ref(entry.code, on_drop)
        self.code: types.CodeType | None = None
        self.run: Callable[..., Any] | None = None  # for code that needs no closure
        has_breakpoint = any(constant is _torch.BREAKPOINT_MARKER for constant in entry.code.co_consts)
        if self.graph and self.graph.whole and not self.graph.refusal and not has_breakpoint:
            utils = _torch.unprofiled_dynamo_utils(entry.code.co_names)
            # Dynamo's global is the graph inside a wrapper that turns frame evaluation off, as it already is.
            swaps = {names[0]: wrapper, _torch.DYNAMO_UTILS_GLOBAL: utils}
            self.code = self._reading(swaps, entry.code, scope)
            self.run = None if self.code.co_freevars else types.FunctionType(self.code, scope)

    def _reading(self, swaps: dict[str, Any], code: types.CodeType, scope: dict[str, Any]) -> types.CodeType:
        """A copy of `code` that gets these values for these globals."""
        aliases = {name: f"{name}_direct_{id(self):x}" for name in swaps if name in code.co_names}
        for name, alias in aliases.items():
            scope[alias] = swaps[name]
            weakref.finalize(self, scope.pop, alias, None).atexit = False
        return code.replace(co_names=tuple(aliases.get(name, name) for name in code.co_names))

    def last_run(self) -> float:
        """Without a graph there is no telling, so it is tried first."""
        return self.graph.usage.last_run if self.graph else math.inf


class Cache:
    """The entries that Dynamo would try for this compiler and region, in the order that it would try them."""

    def __init__(self, code: types.CodeType, scope: dict[str, Any], compiler: object, region: int) -> None:
        self.code, self.scope, self.compiler, self.region = code, scope, compiler, region
        self.candidates: tuple[GuardedCode, ...] = ()  # replaced and never changed, for other threads may be reading it
        self.is_open = False  # a call may run one of them directly
        self.is_precompiled = False
        self._may_be_skipped = False
        self._recent_first = True
        # While these three hold, Dynamo has no new entry. Loading precompiled code adds globals.
        self.generation: object = None
        self.stance: object = None
        self.scope_size = -1

    def refresh(self) -> bool:
        """Read Dynamo's cache again, and say whether calls may go directly. Never waits for a compilation."""
        if not _torch.compile_lock.acquire(blocking=False):
            return False
        try:
            generation = Generation.current
            self._read()
            for guarded in self.candidates:
                guarded.watch.rearm()
            self.generation, self.stance, self.scope_size = generation, _torch.plain_stance(), len(self.scope)
            self._update_is_open()
            return self.is_open and self.stance is not None
        finally:
            _torch.compile_lock.release()

    def still_has(self, guarded: GuardedCode) -> bool:
        return self.refresh() and guarded in self.candidates

    def move_to_front(self, guarded: GuardedCode) -> None:
        """As Dynamo does on a hit. The order decides when the guards of two entries accept a call."""
        if self._recent_first:
            self.candidates = (guarded, *[other for other in self.candidates if other is not guarded])

    def after_dynamo(self, start: int, may_give_up: bool) -> None:
        """Catch up with a call that went through Dynamo at this time of the clock."""
        if self.generation is not Generation.current or len(self.scope) != self.scope_size:
            self.refresh()
        used = [guarded for guarded in self.candidates if guarded.graph and guarded.graph.usage.last_run > start]
        if used and used[0] is not self.candidates[0]:
            self.move_to_front(used[0])
        # Dynamo skips code that it gives up on, whatever is cached, and cannot be asked whether it has.
        # So after a call that ran no graph, calls go through Dynamo until one does.
        may_be_skipped = not used and (may_give_up or self._may_be_skipped)
        if may_be_skipped != self._may_be_skipped:
            self._may_be_skipped = may_be_skipped
            self._update_is_open()

    def _read(self) -> None:
        entries = [
            entry
            for entry in _torch.cache_entries(self.code)
            if entry.region == self.region and entry.compiler == self.compiler
        ]
        known = {id(guarded.guards): guarded for guarded in self.candidates}
        if len(entries) > 1 and id((newest := max(entries, key=lambda entry: entry.number)).guards) not in known:
            # Dynamo can be told to keep the order of compilation. Where it put the new entry shows whether it was.
            self._recent_first = newest is not entries[-1]
        on_drop = functools.partial(_drop_dead_entries, weakref.ref(self))
        candidates = [known.get(id(entry.guards)) or GuardedCode(entry, self.scope, on_drop) for entry in entries]
        # Dynamo's own order lacks the calls that did not go through it.
        self.candidates = tuple(
            sorted(candidates, key=GuardedCode.last_run, reverse=True) if self._recent_first else candidates
        )
        self.is_precompiled = _torch.is_precompiled(self.code)

    def _update_is_open(self) -> None:
        has_way_in = any(guarded.code is not None for guarded in self.candidates)
        self.is_open = has_way_in and not (self.is_precompiled or self._may_be_skipped)


def _drop_dead_entries(reference: "weakref.ref[Cache]", _: object) -> None:
    if (cache := reference()) is not None:
        cache.candidates = tuple(guarded for guarded in cache.candidates if guarded.original() is not None)


_caches: "weakref.WeakSet[Cache]" = weakref.WeakSet()
_registering = threading.RLock()


def cache_of(function: types.FunctionType, compiler: object, region: int) -> Cache:
    """Functions that share Dynamo's entries share a `Cache`, as the layers of a model do."""
    code, scope = function.__code__, function.__globals__
    with _registering:
        for cache in _caches:
            if cache.code is code and cache.scope is scope and (cache.region, cache.compiler) == (region, compiler):
                return cache
        _caches.add(cache := Cache(code, scope, compiler, region))
        return cache
