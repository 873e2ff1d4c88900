"""Bounded caches that drop what has gone unused for longest. Importing this does not import torch."""

import collections
import contextlib
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_V = TypeVar("_V")

limit = 16384  # of each cache
clearers: list[Callable[[], object]] = []  # one for each thing that remembers a decision of torch's
_all: list["Lru[object]"] = []


class Lru(Generic[_V]):
    """It needs no lock: each step is atomic, and an entry that a race loses only costs a miss."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Hashable, _V] = collections.OrderedDict()
        _all.append(self)  # type: ignore[arg-type]
        clearers.append(self._entries.clear)

    def get(self, key: Hashable) -> _V | None:
        try:
            self._entries.move_to_end(key)
        except KeyError:
            return None
        return self._entries.get(key)

    def put(self, key: Hashable, value: _V) -> None:
        self._entries[key] = value
        self.trim()

    def trim(self) -> None:
        while len(self._entries) > limit:
            with contextlib.suppress(KeyError):
                self._entries.popitem(last=False)


def clear_all() -> None:
    for clear in clearers:
        clear()


def set_limit(most: int) -> None:
    global limit
    limit = most
    for cache in _all:
        cache.trim()
