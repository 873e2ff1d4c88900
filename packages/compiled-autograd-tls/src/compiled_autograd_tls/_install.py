"""Pointing torch's engine, switch and flags at each thread's own state.

Every patch here is removable once torch keeps that state per thread.
"""

import contextlib
import functools
import sys
import threading
import types
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from . import _carrier, _compiled, _compilers, _eager, _graphs, _roots, _seeds, _task, _thread, _torch, _window
from ._patching.fingerprint import installed_release, tested_releases
from ._thread import current
from ._torch_places import changed

lock = threading.RLock()
_originals: list[tuple[object, str, object]] = []
_FLAGS = ("in_compiled_autograd_region", "compiled_autograd_enabled_force_eager", "active_disable_ctx", "depth")


def install() -> None:
    """Make compiled autograd's state per thread. Call it while no other thread is starting a backward."""
    with lock:
        if _originals:
            return
        tested = f"{tested_releases()[0]} to {tested_releases()[-1]}"
        if installed_release() not in tested_releases():
            raise RuntimeError(f"compiled-autograd-tls is untested on torch {torch.__version__}. Install {tested}.")
        if type(_torch.compiled_autograd) is not types.ModuleType:
            message = "another copy of compiled-autograd-tls is installed; this one stands aside and works through it"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return
        if _torch.compiled_autograd.depth:
            raise RuntimeError("torch's own compiled autograd is on; call install() outside its block")
        _keep_from_dynamo(_carrier, _compiled, _compilers, _eager, _graphs, _roots, _task, _thread, _torch, _window)
        _keep_from_dynamo(_seeds, sys.modules[__name__])
        # On a new thread, which has none of the caller's modes, such as inference mode, and which Dynamo leaves alone.
        with ThreadPoolExecutor(1) as pool:
            if places := pool.submit(changed).result():
                raise RuntimeError(
                    f"compiled-autograd-tls is untested on this torch {torch.__version__}, which has changed "
                    f"{', '.join(places)}. Remove any patch of that, or install a release from {tested}."
                )
            engine = pool.submit(_Engine).result()
        _clear_cache()
        for owner, name, value in _replacements(engine):
            _originals.append((owner, name, getattr(owner, name)))
            setattr(owner, name, value)


def uninstall() -> None:
    """Give torch its process-wide state back."""
    with lock:
        if not _originals:
            return
        if _thread.open_blocks:
            raise RuntimeError("cannot uninstall while an enable() or disable() block is open on any thread")
        _clear_cache()
        while _originals:
            setattr(*_originals.pop())


def _replacements(engine: "_Engine") -> Iterator[tuple[object, str, object]]:
    yield _torch.Variable, "_execution_engine", engine
    yield _torch.bindings, "_will_engine_execute_node", _task.will_engine_execute_node
    yield _torch.bindings, "_current_graph_task_execution_order", _task.execution_order
    yield _torch.native, "set_autograd_compiler", _thread.swap_compiler
    yield _torch.native, "clear_cache", _clear_cache
    yield _torch.compiled_autograd, "_enable", _thread.switched_on
    yield _torch.compiled_autograd, "_disable", _thread.switched_off
    yield _torch.compiled_autograd, "reset", _reset
    yield _torch.compiled_autograd, "__class__", _PerThreadModule


class _Engine(_torch.Engine):  # type: ignore[misc,name-defined]
    def __init__(self) -> None:
        self._eager, self._compiled = _eager.Eager().run, _compiled.Compiled().run

    @property
    def run_backward(self) -> Any:
        # Not through `current`, which would cost every backward a Python call.
        state = _torch.may_be_stashed(_thread.KEY) and _torch.read_stash(_thread.KEY)
        return self._compiled if state and state.tracer_factory is not None else self._eager

    def is_checkpoint_valid(self) -> bool:
        return super().is_checkpoint_valid() and _task.allows_reentrant_checkpoints()


class _PerThreadModule(types.ModuleType):
    @property
    def thread_state(self) -> _thread.Fields:
        """For another copy of this package."""
        return current()

    @property
    def compiled_autograd_enabled(self) -> bool:
        # Dynamo traces hooks differently by this flag, with no guard, since it takes it for process-wide.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch._dynamo.variables."):
            _torch.guard_on_flag("compiled_autograd_enabled")
        return current().tracer_factory is not None


def _set_flag(name: str, value: object) -> None:
    _thread.update(current(), {name: value})


def _per_thread(name: str) -> property:
    return property(lambda _: getattr(current(), name), lambda _, value: _set_flag(name, value))


for _name in _FLAGS:
    setattr(_PerThreadModule, _name, _per_thread(_name))


def _clear_cache() -> None:
    with _window.turn():
        _torch.clear_graph_cache()


def _reset() -> None:
    if current().in_compiled_autograd_region:
        raise AssertionError("compiled autograd cannot be reset from inside one of its graphs")
    _thread.swap_compiler(None, False)
    with _window.turn():
        _torch.clear_graph_cache()
        _torch.forget_logging_state()


def _keep_from_dynamo(*modules: types.ModuleType) -> None:
    """A backward inside a compiled function would otherwise have Dynamo compile our own frames."""
    names = {module.__name__ for module in modules}
    pending: list[Any] = [value for module in modules for value in vars(module).values()]
    while pending:
        value = pending.pop()
        if isinstance(value, types.CodeType):
            _torch.never_compile(value)
            pending += value.co_consts
        elif isinstance(value, property | staticmethod):
            pending.append(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, functools.cached_property):
            pending.append(value.func)
        elif callable(value) and getattr(value, "__module__", None) in names:
            with contextlib.suppress(AttributeError):
                pending += (
                    vars(value).values() if isinstance(value, type) else [getattr(value, "__wrapped__", value).__code__]
                )
