"""A bounded cache that drops what has gone unused for longest."""

import collections
from collections.abc import Hashable
from typing import Generic, TypeVar

_V = TypeVar("_V")


class Lru(Generic[_V]):
    """It needs no lock: each step is atomic, and an entry that a race loses only costs a miss."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Hashable, _V] = collections.OrderedDict()
        self._limit = 0

    def get(self, key: Hashable) -> _V | None:
        try:
            self._entries.move_to_end(key)
        except KeyError:
            return None
        return self._entries.get(key)

    def put(self, key: Hashable, value: _V) -> None:
        self._entries[key] = value
        self._trim()

    def clear(self) -> None:
        self._entries.clear()

    def set_limit(self, limit: int) -> None:
        self._limit = limit
        self._trim()

    def _trim(self) -> None:
        while len(self._entries) > self._limit:
            try:
                self._entries.popitem(last=False)
            except KeyError:
                return
