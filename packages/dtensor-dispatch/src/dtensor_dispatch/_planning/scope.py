"""Planning as a state of the thread, in which torch's caches are bypassed and its choices pruned and watched."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import _torch
from .._torch import rules, strategies
from .._torch.frames import hidden_from_dynamo
from . import prices
from .pruning import Expansion, Pruning, total_cost


@dataclass
class Scope:
    exhaustive: bool  # torch works everything out itself, from nothing
    pruning: Pruning | None = None
    memo: dict[Any, Any] = field(default_factory=dict)
    size_dependent: bool = False  # other sizes of the same class might get another answer


class _Current(threading.local):
    scope: Scope | None = None


_current = _Current()


@contextlib.contextmanager
def planning(exhaustive: bool = False) -> Iterator[Scope]:
    outer, scope = _current.scope, Scope(exhaustive)
    _current.scope = scope
    try:
        yield scope
    finally:
        _current.scope = outer


def depend_on_sizes() -> None:
    """The decision that is being made holds for no other sizes."""
    if _current.scope:
        _current.scope.size_dependent = True


def patches() -> Iterator[_torch.Patch]:
    """Removable once torch bounds these caches, and says whether a strategy won on cost."""
    for owner, name, uncached in rules.caches_behind_planning():
        bypass = _bypassing(getattr(owner, name), _path_finder if uncached is strategies.PathFinder else uncached)
        yield owner, name, staticmethod(bypass) if isinstance(owner, type) else bypass
    yield *rules.STRATEGY_CHOOSER, _watching(getattr(*rules.STRATEGY_CHOOSER))
    for owner, name in strategies.EXPANDERS:
        if strategies.is_torchs(expand := getattr(owner, name)):
            yield owner, name, _pruning(expand)


def _bypassing(cached: Any, uncached: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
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


def _path_finder(*args: Any, **kwargs: Any) -> Any:
    finder, scope = strategies.PathFinder(*args, **kwargs), _current.scope
    if scope and not scope.exhaustive and strategies.are_unpatched():
        prices.remember_paths(finder)
    return finder


def _pruning(expand: Callable[..., Any]) -> Callable[..., Any]:
    """Removable once torch looks for the cheapest strategy without listing them all."""

    @hidden_from_dynamo
    @functools.wraps(expand)
    def call(*args: Any, **options: Any) -> Any:
        pruning = _current.scope and _current.scope.pruning
        if pruning and len(args) == 3 and type(args[2]) is list and not rules.has_foreign_rule(args[1].op):
            with planning():  # so that if torch must list them all after all, its path finders have seen nothing yet
                shortlist = pruning.shorten(Expansion(expand, args[0], args[1], args[2], options))
            if shortlist is not None:
                return shortlist
        return expand(*args, **options)

    return call


def _watching(choose: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    @functools.wraps(choose)
    def call(strategy: Any, *args: Any, **kwargs: Any) -> Any:
        chosen, scope = choose(strategy, *args, **kwargs), _current.scope
        if scope and scope.pruning:
            scope.pruning.see_choice(strategy, *args, **kwargs)
        # A choice that needs no communication wins at any size, and so does the only possible one.
        if scope and len(strategy.strategies) > 1 and total_cost(chosen) > 0:
            scope.size_dependent |= sum(total_cost(other) < math.inf for other in strategy.strategies) > 1
        return chosen

    return call
