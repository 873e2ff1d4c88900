"""Planning as a state of the thread, in which torch's caches are bypassed."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import _torch
from .._patching.patches import Patches
from .._torch.frames import hidden_from_dynamo

# They have no bound, and would keep meshes alive.
_PATH_FINDERS = "torch.distributed.tensor._redistribute:get_redistribute_planner"
CACHES = (
    _PATH_FINDERS,
    "torch.distributed.tensor._redistribute:_gen_transform_infos",
    "torch.distributed.tensor._collective_utils:MeshTopoInfo.build_from_mesh",
)


@dataclass
class Scope:
    exhaustive: bool  # torch works everything out itself, from nothing
    pruning: Any = None  # see _features/pruning
    memo: dict[Any, Any] = field(default_factory=dict)
    size_dependent: bool = False  # other sizes of the same class might get another answer


class _Current(threading.local):
    scope: Scope | None = None


_current = _Current()


def current() -> Scope | None:
    return _current.scope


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


def install(patches: Patches) -> None:
    """Removable once torch bounds these caches."""
    for place in CACHES:
        patches.wrap(place, functools.partial(_bypassing, place))


def prepare_path_finder(finder: Any) -> None:
    """_features/pruning replaces this."""


def _new_path_finder(*args: Any, **kwargs: Any) -> Any:
    prepare_path_finder(finder := _torch.redistribution.DTensorRedistributePlanner(*args, **kwargs))
    return finder


def _bypassing(place: str, cached: Any) -> Callable[..., Any]:
    uncached = _new_path_finder if place == _PATH_FINDERS else inspect.unwrap(cached)

    @hidden_from_dynamo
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
