"""The concurrency protocol.

The engine has one hook for the whole process, and reads it, without the GIL, early in every
backward. The *window* is the time for which the hook is on.

Invariant: while the window is open, the only call between entering the engine and reading the
hook is that of the thread that opened it.

An eager call is in `approaching` from before it enters until its first node starts. It adds itself
and then reads `_wanted`; an opener sets `_wanted` and then reads `approaching`. So at least one
sees the other, and eager calls need no lock while no one wants the window. A call that has a seed
is known to be past the hook sooner, as soon as its first node is queued.

No one waits for a whole backward, or for a device's thread: only for an eager call to get past the
hook, or for a compiled call to walk its graph. Every wait has a deadline.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import _seeds, _torch

_POLL = 0.0002  # eager calls do not notify, so that they stay cheap
_COURTESY = 0.02  # how long new eager calls hold back for an opener, which could otherwise starve

approaching: dict[int, torch.Tensor | None] = {}  # each call's seed, if it has one
_changed = threading.Condition()
_turn = threading.Lock()  # in front of torch's own mutex, which raises instead of waiting
_turn_holder: int | None = None
_wanted = _open = False
_timeout = 600.0


def set_timeout(seconds: float) -> None:
    """How long a backward waits for another thread before it raises `TimeoutError`. At first, 600."""
    global _timeout
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"the timeout must be a number of seconds, got {seconds!r}")
    if not 0 < seconds <= threading.TIMEOUT_MAX:
        raise ValueError(f"the timeout must be positive and finite, got {seconds}")
    _timeout = float(seconds)


def approach(call: int, seed: torch.Tensor | None = None) -> None:
    """Call before an eager backward. The caller takes `call` out of `approaching` again."""
    approaching[call] = seed
    if _wanted:
        del approaching[call]
        with _changed:
            if _open and _turn_holder == threading.get_ident():
                raise RuntimeError("a backward cannot start while compiled autograd is walking another on this thread")
            _changed.wait_for(lambda: not _wanted, _COURTESY)
            if not _changed.wait_for(lambda: not _open, _timeout):
                raise _timed_out("a compiled backward on another thread to walk its graph")
            approaching[call] = seed


def let_go_first(call: int, deadline: float) -> None:
    """Wait for `call` to reach its first node, or give up without an error."""
    while call in approaching and time.monotonic() < deadline:
        time.sleep(_POLL)


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """The right to use torch's compiled autograd and its cache. Take Dynamo's compile lock first, if at all."""
    global _turn_holder
    if _turn_holder == threading.get_ident():
        raise RuntimeError("compiled autograd cannot be used from inside a graph with C++ hooks, or while tracing one")
    acquire(_turn, "a compiled backward on another thread; one with C++ hooks, as from retain_grad, cannot overlap")
    try:
        _turn_holder = threading.get_ident()
        yield
    finally:
        _turn_holder = None
        _turn.release()


def open_window(hook: Callable[[], Any], dynamic: bool) -> None:
    """Needs the turn, and must be followed by `close_window` even if it raises."""
    global _wanted, _open
    deadline = time.monotonic() + _timeout
    with _changed:
        _wanted = True
        while approaching and not all(map(_is_past_the_hook, approaching.copy().values())):
            if time.monotonic() > deadline:
                raise _timed_out("an eager backward on another thread to reach its first node")
            _changed.wait(_POLL)
        _open = True
        _torch.set_engine_hook(hook, dynamic)


def _is_past_the_hook(seed: torch.Tensor | None) -> bool:
    return seed is not None and _seeds.is_queued(seed)


def close_window() -> None:
    global _wanted, _open
    with _changed:
        if _open:
            _torch.set_engine_hook(None, False)
        _wanted = _open = False
        _changed.notify_all()


def acquire(lock: Any, holder: str) -> None:
    if not lock.acquire(timeout=_timeout):
        raise _timed_out(holder)


def _timed_out(awaited: str) -> TimeoutError:
    return TimeoutError(f"waited {_timeout:g} s for {awaited}. compiled_autograd_tls.set_timeout sets how long")


def _forget_other_threads() -> None:
    global _changed, _turn, _turn_holder
    approaching.clear()
    _changed, _turn, _turn_holder = threading.Condition(), threading.Lock(), None
    close_window()


os.register_at_fork(after_in_child=_forget_other_threads)
