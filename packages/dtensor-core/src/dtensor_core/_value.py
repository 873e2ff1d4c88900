"""The base of every value: immutable, and interned for as long as someone holds it."""

import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar, NoReturn, TypeVar

_V = TypeVar("_V", bound="Value")

# A WeakValueDictionary would do, at twice the cost of making a value.
_living: dict[Hashable, "weakref.ref[Any]"] = {}
# Re-entrant, because a finalizer that runs while it is held may make a value.
_lock = threading.RLock()
_set = object.__setattr__
# Deletes an entry only if its reference is dead, in one step. WeakValueDictionary is built on it.
_remove_if_dead = weakref._remove_dead_weakref  # type: ignore[attr-defined]


class Value:
    """A subclass names its constructor's arguments in `_fields` and returns `_intern(...)` from `__new__`."""

    __slots__ = ("__weakref__",)
    _fields: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def _intern(cls: type[_V], *fields: object, key: Any = None) -> _V:
        key = (cls, fields if key is None else key)
        with _lock:
            known = _living.get(key)
            value: _V | None = None if known is None else known()
            if value is None:
                value = object.__new__(cls)
                for position, name in enumerate(cls._fields):
                    _set(value, name, fields[position])
                _living[key] = weakref.ref(value, _forgetting(key))
        return value

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: cannot set {name!r}")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: cannot delete {name!r}")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), tuple(getattr(self, name) for name in self._fields)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._fields)
        return f"{type(self).__name__}({fields})"


def _forgetting(key: Hashable) -> Callable[[object], object]:
    """A weak reference's callback, made of built-ins: in Python code, a signal's exception would be lost.

    `next` makes the one call that the iterator stands for, and takes the dead reference as its unused default.
    """
    return functools.partial(next, itertools.starmap(_remove_if_dead, ((_living, key),)))


def integer(what: str, value: Any, least: int = 0) -> int:
    """Return `value` as a plain int, or raise an error that names `what`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, got {value!r}") from None
    if number < least:
        raise ValueError(f"{what} must {f'be at least {least}' if least else 'not be negative'}, got {number}")
    return number


def integers(what: str, values: Iterable[Any], least: int = 0) -> tuple[int, ...]:
    return tuple(integer(what, value, least) for value in values)
