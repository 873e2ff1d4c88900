"""Turning the loop on and off."""

import contextlib
import importlib
import operator
import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from .._build import loading
from .._corrections import kinds
from .._errors import PACKAGE, Unavailable
from .._lines import not_the_users
from . import choices, support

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
        self.wants_corrections = kinds.ALL
        self.corrects = False  # their hooks are in place, also when the loop cannot run
        self.without_loop = False  # started where the loop cannot run
        self.open_blocks = 0
        self.cache_limit = _DEFAULT_CACHE_LIMIT
        self.warned: set[str] = set()
        self.last_rank: int | None = None  # for a report after the process group is gone


state = _State()
os.register_at_fork(after_in_child=lambda: setattr(state, "lock", threading.RLock()))


def enable(
    strict: bool = False,
    *,
    verify: bool = False,
    corrections: bool | None = None,
    skip_corrections: str | Iterable[str] | None = None,
) -> bool:
    """Run this process's DTensor ops on the compiled loop, building it if need be.

    Returns whether it is on. If it cannot be, this warns once and ops stay on torch's own
    path, or with `strict`, this raises `RuntimeError`. With `verify`, and until the loop
    is next off, each plan is checked against torch once, before it is replayed.

    Results that torch gets wrong are corrected, with or without the loop. `corrections=False`
    turns that off, and `skip_corrections` turns off those that it names, until either is given
    again or `disable()`. Ranks that choose differently get an error.
    """
    wanted = choices.from_arguments(corrections, skip_corrections)
    with state.lock:
        is_on = _try_to_start(strict, verify, wanted, stacklevel=3)
        state.wanted = is_on or state.without_loop
        return is_on


def disable() -> None:
    """Go back to torch's own path. Tensors made meanwhile keep working."""
    with state.lock:
        state.wanted = False
        _stop()


def is_enabled() -> bool:
    return state.on


@contextlib.contextmanager
def enabled(
    strict: bool = False,
    *,
    verify: bool = False,
    corrections: bool | None = None,
    skip_corrections: str | Iterable[str] | None = None,
) -> Iterator[None]:
    """Be on, for the whole process, until the last such block ends. Corrections are as given until this one does."""
    wanted = choices.from_arguments(corrections, skip_corrections)
    with state.lock:
        before = state.wants_corrections
        _try_to_start(strict, verify, wanted, stacklevel=4)
        state.open_blocks += 1
    try:
        yield
    finally:
        with state.lock:
            state.open_blocks -= 1
            if not state.open_blocks and not state.wanted:
                _stop()
            elif wanted is not None and (state.on or state.without_loop):
                _choose_corrections(before)


def clear_cache() -> None:
    """Forget every plan."""
    if state.corrects:
        from .._corrections import hooks

        hooks.forget_decisions()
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


def _try_to_start(strict: bool, verify: bool, corrections: frozenset[kinds.Kind] | None, stacklevel: int) -> bool:
    if support.turned_off():
        return state.on
    choices.allowed_by_environment()  # which raises for a bad name, before anything has changed
    can_correct = False
    try:
        if state.installed is None:
            _check_torch()
        can_correct = True
        installed = state.installed or _install()
    except Unavailable as error:
        if strict:
            raise
        if can_correct and _claim_process():  # or this rank would run other collectives than its peers
            _choose_corrections(corrections)
            state.without_loop = True
        if error.cause not in state.warned:
            state.warned.add(error.cause)
            message = f"{error} Running on stock torch{', with corrections' if kinds.chosen else ''}."
            warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
        return False
    corrected = kinds.chosen if state.corrects else None
    _choose_corrections(corrections)
    if not state.on:
        try:
            installed.patches.apply()
        except BaseException:
            _set_corrections(corrected)
            raise
    state.verify |= bool(verify)
    installed.planner.raise_own_bugs(state.verify)
    state.on = True  # first, with nothing in between where a signal's handler could run
    installed.loop.switch(True, state.verify)
    return True


def _choose_corrections(wanted: frozenset[kinds.Kind] | None) -> None:
    if wanted is not None:
        state.wants_corrections = wanted
    _set_corrections(state.wants_corrections & choices.allowed_by_environment())


def _set_corrections(chosen: frozenset[kinds.Kind] | None) -> None:
    """None is stock."""
    if chosen != (kinds.chosen if state.corrects else None):
        from . import corrections

        state.corrects = True  # first, so that `disable()` cleans up after an interruption
        corrections.choose(chosen)
        state.corrects = chosen is not None
        clear_cache()


def _stop() -> None:
    state.wants_corrections, state.without_loop = kinds.ALL, False
    if state.installed is not None:
        try:
            state.installed.loop.switch(False, False)
        finally:
            state.on = state.verify = False
        state.installed.patches.undo()
        clear_cache()
    _set_corrections(None)


def _check_torch() -> None:
    support.check_torch()
    try:
        # First and alone: under DTENSOR_DISPATCH_AUTO, this import calls `enable()`.
        importlib.import_module("torch.distributed.tensor")
        from .. import _torch
        from . import corrections, patches  # noqa: F401
    except (ImportError, AttributeError) as error:
        raise Unavailable(f"this torch lacks something that we use ({error})", support.USE_TESTED) from error
    owner = vars(_torch.dispatcher).get(_OWNER, PACKAGE)
    if owner != PACKAGE:
        raise Unavailable(f"another copy, {owner}, already serves this process", "This one stands aside; use that one.")


def _claim_process() -> bool:
    """Kernels cannot be taken out of torch's dispatch table, so the first copy keeps it for good."""
    from .. import _torch

    return bool(vars(_torch.dispatcher).setdefault(_OWNER, PACKAGE) == PACKAGE)


def _install() -> Installed:
    from .. import _core, _torch
    from .._corrections import views
    from .._planning.planner import Planner
    from . import bypassed, corrections, layers
    from .patches import Patches

    support.check_platform()
    native = loading.load()
    with views.torchs_own_slot():
        if misread := native.misread_memory(_torch):
            cause = f"{misread} is not laid out in memory as the native module expects"
            raise Unavailable(cause, "Undo whatever changed it, or use an official build of torch.")
        if not _claim_process():
            _check_torch()  # which raises: another copy came first while this one was building
        planner = Planner(on_plan=_remember_rank)
        patched = bypassed.BYPASSED, bypassed.is_patch
        loop: Loop = native.Loop(_torch, _core, planner, layers, *patched, corrections.FOR_THE_LOOP)
    state.installed = Installed(loop, planner, Patches(loop, clear_cache))
    loop.pass_over_files(not_the_users())
    set_cache_limit(state.cache_limit)
    return state.installed


def _remember_rank() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        state.last_rank = dist.get_rank()
