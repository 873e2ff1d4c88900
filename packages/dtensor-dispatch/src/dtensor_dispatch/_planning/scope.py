"""Planning as a state of the thread, in which torch's caches are bypassed and its choices watched."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import _torch


@dataclass
class Scope:
    memo: dict[Any, Any] = field(default_factory=dict)
    size_dependent: bool = False  # other sizes of the same class might get another answer


class _Current(threading.local):
    scope: Scope | None = None


_current = _Current()


@contextlib.contextmanager
def planning() -> Iterator[Scope]:
    outer, scope = _current.scope, Scope()
    _current.scope = scope
    try:
        yield scope
    finally:
        _current.scope = outer


def patches() -> Iterator[_torch.Patch]:
    """Removable once torch bounds these caches, and says whether a strategy won on cost."""
    for owner, name, uncached in _torch.caches_behind_planning():
        bypass = _bypassing(getattr(owner, name), uncached)
        yield owner, name, staticmethod(bypass) if isinstance(owner, type) else bypass
    yield *_torch.STRATEGY_CHOOSER, _watching(getattr(*_torch.STRATEGY_CHOOSER))


def _bypassing(cached: Any, uncached: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(cached)
    def call(*args: Any, **kwargs: Any) -> Any:
        scope = _current.scope
        if scope is None:
            return cached(*args, **kwargs)
        key = (uncached, args, *kwargs.items())
        if key not in scope.memo:
            scope.memo[key] = uncached(*args, **kwargs)
        return scope.memo[key]

    vars(call).update({name: getattr(cached, name) for name in ("cache_clear", "cache_info") if hasattr(cached, name)})
    return call


def _watching(choose: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(choose)
    def call(strategy: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = choose(strategy, *args, **kwargs)
        # A choice that needs no communication wins at any size, and so does the only possible one.
        if (scope := _current.scope) and len(strategy.strategies) > 1 and _cost(chosen) > 0:
            scope.size_dependent |= sum(_cost(other) < math.inf for other in strategy.strategies) > 1
        return chosen

    return call


def _cost(candidate: Any) -> float:
    return float(sum(itertools.chain.from_iterable(candidate.redistribute_cost)))
