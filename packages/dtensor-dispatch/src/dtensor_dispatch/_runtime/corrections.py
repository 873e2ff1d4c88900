"""Putting the corrections in place, and taking them away. This needs no native module."""

import types
from typing import Any

from .._corrections import copies, graphs, hooks, kinds, lookups, views
from .._torch import decisions

# What native/ops/corrections.pxi reads and calls.
FOR_THE_LOOP = types.SimpleNamespace(
    follows_views=False,
    copies=copies.real.copies,
    bases=copies.real.copies_of,
    stale=copies.real.stale,
    note_copy=views.note_replayed_copy,
    after_write=views.after_write,
    zero_foreign_rows=lookups.zero_foreign_rows,
)
_INHERITED = object()  # a class had no attribute of its own
_attributes: list[tuple[object, str, object, Any]] = []  # owner, name, our value, and the one before
_handlers: list[tuple[Any, object, Any]] = []


def _held(owner: object, name: str) -> Any:
    """Of a class, a static method as it is stored."""
    return vars(owner).get(name, _INHERITED) if isinstance(owner, type) else getattr(owner, name)


def choose(chosen: frozenset[kinds.Kind] | None) -> None:
    """None takes the repairs away too."""
    graphs.note_traced_with(kinds.chosen | {None} if _attributes else frozenset())
    if chosen is None:
        undo()
        kinds.chosen = frozenset()
        graphs.allow_all()
        return
    before, kinds.chosen = kinds.chosen, chosen
    try:
        _switch(True) if _attributes else apply()
    except BaseException:
        kinds.chosen = before
        raise
    graphs.guard_those_unfit_for(chosen | {None})


def _switch(on: bool) -> None:
    FOR_THE_LOOP.follows_views = on and kinds.Kind.COPIED_VIEW in kinds.chosen
    hooks.switch(on)


def apply() -> None:
    undo()
    try:
        for owner, name, value in list(hooks.patches()):
            _attributes.append((owner, name, value, _held(owner, name)))
            setattr(owner, name, value)
        for op, handler in list(hooks.handlers()):
            _handlers.append((op, handler, decisions.handlers.get(op)))
            decisions.handlers[op] = handler
        _switch(True)
    except BaseException:
        undo()
        raise


def undo() -> None:
    """What someone else has put in front of ours stays. Ours then passes their calls on to torch."""
    if _attributes:
        _switch(False)
    while _handlers:
        op, handler, original = _handlers.pop()
        if decisions.handlers.get(op) is handler:
            del decisions.handlers[op]
            decisions.handlers.update({} if original is None else {op: original})
    while _attributes:
        owner, name, value, original = _attributes.pop()
        if _held(owner, name) is value:
            delattr(owner, name) if original is _INHERITED else setattr(owner, name, original)
        if not _attributes:
            decisions.clear_torchs_caches()  # the one that is now back, too
