"""Switching compiled autograd for the calling thread."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from . import _install, _thread, _torch
from ._thread import Compiler
from ._torch import compiled_autograd

_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclass(frozen=True)
class State:
    """A snapshot of one thread's state."""

    enabled: bool
    compiler: Compiler | None
    dynamic: bool
    in_region: bool
    """Whether the thread is running a compiled backward graph."""
    depth: int
    """How many `enable` blocks are open on the thread."""


def enable(compiler: Compiler, dynamic: bool = True) -> contextlib.AbstractContextManager[None]:
    """Send this thread's backwards through `compiler`, such as `torch.compile()`, within the block."""
    if not callable(compiler):
        raise TypeError(f"the compiler must be callable, as torch.compile(backend=...) is, got {compiler!r}")
    if not isinstance(dynamic, bool):
        raise TypeError(f"dynamic must be True or False, got {dynamic!r}")
    return _installed(lambda: compiled_autograd._enable(compiler, dynamic))


def disable() -> contextlib.AbstractContextManager[None]:
    """Run this thread's backwards eagerly within the block."""
    return _installed(lambda: compiled_autograd._disable())


def is_enabled() -> bool:
    """Whether this thread's backwards are compiled. `torch.compile` traces this, and guards on the answer."""
    return compiled_autograd.compiled_autograd_enabled  # type: ignore[no-any-return]


def state() -> State:
    current = compiled_autograd.thread_state if hasattr(compiled_autograd, "thread_state") else _thread.Fields()
    compiler = None if current.tracer_factory is None else _thread.compiler_of(current.tracer_factory)
    return State(compiler is not None, compiler, current.dynamic, current.in_compiled_autograd_region, current.depth)


def inherit(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`function`, set to run on any thread with the state that this one has now.

    As in `pool.submit(inherit(step), batch)`. The worker gets its own state back afterwards.
    """
    if not callable(function):
        raise TypeError(f"inherit needs a function, got {function!r}")
    now, configured = state(), _torch.config.compiled_autograd

    @functools.wraps(function)
    def with_state(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        # With the config flag, torch.compile turns it on by itself, which disable() would forbid.
        off = _installed(contextlib.nullcontext) if configured else disable()
        block = off if now.compiler is None else enable(now.compiler, now.dynamic)
        with block, _torch.thread_config(compiled_autograd=configured):
            return function(*args, **kwargs)

    return with_state


@contextlib.contextmanager
def _installed(block: Callable[[], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with _install.lock:  # so that no uninstall() comes between the two
            _install.install()
            stack.enter_context(block())
        yield
