"""Turning the loop on and off."""

import contextlib
import operator
import os
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from . import _build, _support
from ._errors import Unavailable

_DEFAULT_CACHE_LIMIT = 16384
_OWNER = "_dtensor_dispatch_owner"  # every version and vendored copy must agree on this name


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.native: ModuleType | None = None
        self.planner: Any = None
        self.patches: Any = None
        self.on = False
        self.wanted = False  # by enable(), rather than by an open block
        self.verify = False
        self.open_blocks = 0
        self.cache_limit = _DEFAULT_CACHE_LIMIT
        self.warned: set[str] = set()


state = _State()
os.register_at_fork(after_in_child=lambda: setattr(state, "lock", threading.RLock()))


def enable(strict: bool = False, *, verify: bool = False) -> bool:
    """Run this process's DTensor ops on the compiled loop, building it if need be.

    Returns whether it is on. If it cannot be, this warns once and torch runs as
    before, or with `strict`, this raises `RuntimeError`. With `verify`, and until the loop
    is next off, each plan is checked against torch before it is replayed.
    """
    with state.lock:
        state.wanted = _try_to_start(strict, verify, stacklevel=3)
        return state.wanted


def disable() -> None:
    """Go back to torch's own path. Tensors made meanwhile keep working."""
    with state.lock:
        state.wanted = False
        _stop()


def is_enabled() -> bool:
    return state.on


@contextlib.contextmanager
def enabled(strict: bool = False, *, verify: bool = False) -> Iterator[None]:
    """Be on, for the whole process, until the last such block ends."""
    with state.lock:
        _try_to_start(strict, verify, stacklevel=4)
        state.open_blocks += 1
    try:
        yield
    finally:
        with state.lock:
            state.open_blocks -= 1
            if not state.open_blocks and not state.wanted:
                _stop()


def clear_cache() -> None:
    """Forget every plan."""
    if state.native is not None:
        state.native.clear()
        state.planner.memory.entries.clear()


def set_cache_limit(limit: int) -> None:
    """Keep at most `limit` plans, and as many specs and shape classes."""
    if isinstance(limit, bool) or not hasattr(limit, "__index__"):
        raise TypeError(f"the cache limit must be an integer, got {limit!r}")
    if not 2 <= limit < 2**62:
        raise ValueError(f"the cache limit must be at least 2 and below 2**62, got {limit}")
    with state.lock:
        state.cache_limit = operator.index(limit)
        if state.native is not None:
            state.native.set_limit(state.cache_limit)
            state.planner.memory.limit = state.cache_limit
            state.planner.memory.trim()


def _try_to_start(strict: bool, verify: bool, stacklevel: int) -> bool:
    if _support.turned_off():
        return state.on
    try:
        if state.native is None:
            _load()
    except Unavailable as error:
        if strict:
            raise
        if error.cause not in state.warned:
            state.warned.add(error.cause)
            warnings.warn(f"{error} Running on stock torch.", RuntimeWarning, stacklevel=stacklevel)
        return False
    assert state.native is not None
    if not state.on:
        state.patches.apply()
    state.verify |= bool(verify)
    state.planner.raise_own_bugs(state.verify)
    state.on = True  # first, with nothing in between where a signal's handler could run
    state.native.switch(True, state.verify)
    return True


def _stop() -> None:
    if state.native is not None:
        try:
            state.native.switch(False, False)
        finally:
            state.on = state.verify = False
        state.patches.undo()
        clear_cache()


def _load() -> None:
    _support.check_platform()
    try:
        from . import _patches, _planner, _torch
    except (ImportError, AttributeError) as error:
        raise Unavailable(f"this torch lacks something that we use ({error})", _support.USE_TESTED) from error
    # Kernels cannot be taken out of torch's dispatch table, so the first copy keeps it for good.
    owner = vars(_torch.dispatcher).get(_OWNER, __package__)
    if owner != __package__:
        raise Unavailable(f"another copy, {owner}, already serves this process", "This one stands aside; use that one.")
    native = _build.load()
    if misread := native.misread_memory(_torch):
        cause = f"{misread} is not laid out in memory as the native module expects"
        raise Unavailable(cause, "Undo whatever changed it, or use an official build of torch.")
    if vars(_torch.dispatcher).setdefault(_OWNER, __package__) != __package__:
        return _load()
    native.install(_torch, _planner)
    state.patches, state.planner = _patches.Patches(native, clear_cache), _planner
    state.native = native
    set_cache_limit(state.cache_limit)
