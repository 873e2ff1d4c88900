"""Turning the loop on and off."""

import contextlib
import operator
import os
import threading
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from .._build import loading
from .._errors import PACKAGE, Unavailable
from . import support

if TYPE_CHECKING:
    from .._planning.planner import Planner
    from ..native._native import Loop
    from .patches import Patches

_DEFAULT_CACHE_LIMIT = 16384
_OWNER = "_dtensor_dispatch_owner"  # every version and vendored copy must agree on this name


class Installed(NamedTuple):
    """What the first `enable()` that succeeds sets up, for good."""

    loop: "Loop"
    planner: "Planner"
    patches: "Patches"


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.installed: Installed | None = None
        self.on = False
        self.wanted = False  # by enable(), rather than by an open block
        self.verify = False
        self.open_blocks = 0
        self.cache_limit = _DEFAULT_CACHE_LIMIT
        self.warned: set[str] = set()
        self.last_rank: int | None = None  # for a report after the process group is gone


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
    if state.installed is not None:
        state.installed.loop.clear()
        state.installed.planner.clear()


def set_cache_limit(limit: int) -> None:
    """Keep at most `limit` plans, and as many specs and shape classes."""
    if isinstance(limit, bool) or not hasattr(limit, "__index__"):
        raise TypeError(f"the cache limit must be an integer, got {limit!r}")
    if not 2 <= limit < 2**62:
        raise ValueError(f"the cache limit must be at least 2 and below 2**62, got {limit}")
    with state.lock:
        state.cache_limit = operator.index(limit)
        if state.installed is not None:
            state.installed.loop.set_limit(state.cache_limit)
            state.installed.planner.set_limit(state.cache_limit)


def _try_to_start(strict: bool, verify: bool, stacklevel: int) -> bool:
    if support.turned_off():
        return state.on
    try:
        installed = state.installed or _install()
    except Unavailable as error:
        if strict:
            raise
        if error.cause not in state.warned:
            state.warned.add(error.cause)
            warnings.warn(f"{error} Running on stock torch.", RuntimeWarning, stacklevel=stacklevel)
        return False
    if not state.on:
        installed.patches.apply()
    state.verify |= bool(verify)
    installed.planner.raise_own_bugs(state.verify)
    state.on = True  # first, with nothing in between where a signal's handler could run
    installed.loop.switch(True, state.verify)
    return True


def _stop() -> None:
    if state.installed is not None:
        try:
            state.installed.loop.switch(False, False)
        finally:
            state.on = state.verify = False
        state.installed.patches.undo()
        clear_cache()


def _install() -> Installed:
    support.check_platform()
    try:
        from .. import _core, _torch
        from .._planning.planner import Planner
        from . import bypassed, layers
        from .patches import Patches
    except (ImportError, AttributeError) as error:
        raise Unavailable(f"this torch lacks something that we use ({error})", support.USE_TESTED) from error
    # Kernels cannot be taken out of torch's dispatch table, so the first copy keeps it for good.
    owner = vars(_torch.dispatcher).get(_OWNER, PACKAGE)
    if owner != PACKAGE:
        raise Unavailable(f"another copy, {owner}, already serves this process", "This one stands aside; use that one.")
    native = loading.load()
    if misread := native.misread_memory(_torch):
        cause = f"{misread} is not laid out in memory as the native module expects"
        raise Unavailable(cause, "Undo whatever changed it, or use an official build of torch.")
    if vars(_torch.dispatcher).setdefault(_OWNER, PACKAGE) != PACKAGE:
        return _install()  # another copy came first while this one was building
    planner = Planner(on_plan=_remember_rank)
    loop: Loop = native.Loop(_torch, _core, planner, layers, bypassed.BYPASSED, bypassed.is_patch)
    state.installed = Installed(loop, planner, Patches(loop, clear_cache))
    set_cache_limit(state.cache_limit)
    return state.installed


def _remember_rank() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        state.last_rank = dist.get_rank()
