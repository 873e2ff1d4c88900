"""The contexts that FSDP2's hooks enter, each of which costs more to build than to be in."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

from . import names as fsdp

_NOTHING = contextlib.nullcontext()


def no_range(name: str, args: str | None = None) -> Any:
    """Removable once `record_function` is cheap while no one listens."""
    return _NOTHING


def no_type_checks() -> Any:
    """Removable once torch stops defining a new context manager for each call."""
    return _NOTHING if fsdp.has_no_type_checker() else NotImplemented


def disabling_dynamo(msg: str | None = None, wrapping: bool = True) -> Any:
    """Removable once FSDP2 wraps each hook once, rather than for each call.

    This is below the hooks, since modules keep those that they were sharded with, and Dynamo reads them.
    """
    return _disable if msg == fsdp.HOOKS_REASON and wrapping else NotImplemented


def unwrapped(fn: Any) -> Any:
    """Removable with `disabling_dynamo`."""
    return fn if type(fn) is types.FunctionType and fsdp.WRAPPED_BY_DYNAMO not in vars(fn) else NotImplemented


def _disable(hook: Callable[..., Any]) -> Any:
    return _kept_disabled(hook) if _holds_nothing(hook) else _disabled(hook)


def _holds_nothing(function: Any) -> bool:
    """True of a method, also behind a decorator. Any other closure may hold a model."""
    if type(function) is not types.FunctionType:
        return False
    cells, inner = function.__closure__, vars(function).get("__wrapped__")
    return cells is None or (len(cells) == 1 and cells[0].cell_contents is inner and _holds_nothing(inner))


def _disabled(hook: Callable[..., Any]) -> Any:
    return fsdp.DisableContext(msg=fsdp.HOOKS_REASON)(hook)


_kept_disabled = functools.lru_cache(maxsize=32)(_disabled)
