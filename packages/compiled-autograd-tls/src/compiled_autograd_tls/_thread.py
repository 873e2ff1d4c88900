"""Each thread's state, and the blocks that change it.

The state is kept in torch's stash, which the engine passes on as it does autocast. So a hook has
the state of the backward's caller on whichever thread it runs, and what it changes ends with its node.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from . import _torch

Compiler = Callable[[torch.fx.GraphModule], Any]


@dataclass
class Fields:
    """Never changed once it is stashed, since backwards share it."""

    tracer_factory: Any = None  # as torch passes it: the tracer's class, with the compiler bound. None is off
    dynamic: bool = False
    in_compiled_autograd_region: bool = False
    compiled_autograd_enabled_force_eager: bool = False
    active_disable_ctx: bool = False
    depth: int = 0


KEY = "autograd_switch"  # of 15 characters at most, which C++ copies without allocating
_AT_FIRST = Fields()
open_blocks: set[object] = set()  # on any thread


def current() -> Fields:
    return (_torch.may_be_stashed(KEY) and _torch.read_stash(KEY)) or _AT_FIRST


def update(before: Fields, fields: dict[str, Any]) -> Fields:
    """Make the thread's state a copy of `before`, but for `fields`."""
    after = object.__new__(Fields)
    after.__dict__ = before.__dict__ | fields
    # The engine copies the stash for every node, so nothing is left there needlessly.
    _torch.stash(KEY, None if after.__dict__ == _AT_FIRST.__dict__ else after)
    return after


def compiler_of(tracer_factory: Any) -> Compiler:
    bound = tracer_factory.args if isinstance(tracer_factory, functools.partial) else ()
    return bound[0] if bound else tracer_factory().compiler_fn  # type: ignore[no-any-return]


def swap_compiler(tracer_factory: Any, dynamic: bool) -> tuple[Any, bool]:
    """In place of torch's `set_autograd_compiler`."""
    before = current()
    update(before, {"tracer_factory": tracer_factory, "dynamic": dynamic})
    return before.tracer_factory, before.dynamic


class Change(contextlib.ContextDecorator):
    """A block that sets some fields. It is a class because every compiled backward opens two, and generators cost."""

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def __enter__(self) -> None:
        open_blocks.add(self)
        self._before = current()
        self._inside = update(self._before, self._fields)

    def __exit__(self, *error: object) -> None:
        now = current()
        if now is self._inside and self._before is not _AT_FIRST:  # a shortcut
            _torch.stash(KEY, self._before)
        else:
            update(now, {name: getattr(self._before, name) for name in self._fields})
        open_blocks.discard(self)

    def _recreate_cm(self) -> "Change":
        """As a decorator, it opens a block of its own for each call."""
        return Change(**self._fields)


@contextlib.contextmanager
def switched_on(compiler_fn: Compiler, dynamic: bool = True, ignore_active_disable_ctx: bool = True) -> Iterator[None]:
    """In place of torch's `_enable`, whose parameters it keeps."""
    with contextlib.ExitStack() as block:
        if current().active_disable_ctx and not ignore_active_disable_ctx:
            pass
        elif _torch.stance_forces_eager():
            block.enter_context(Change(compiled_autograd_enabled_force_eager=True))
        else:
            _torch.prepare_for_compiling()
            factory = functools.partial(_torch.compiled_autograd.AutogradCompilerInstance, compiler_fn)
            block.enter_context(Change(tracer_factory=factory, dynamic=bool(dynamic), depth=current().depth + 1))
            block.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


def switched_off() -> contextlib.AbstractContextManager[None]:
    """In place of torch's `_disable`."""
    return Change(tracer_factory=None, dynamic=False, active_disable_ctx=True)
