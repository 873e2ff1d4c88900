"""Putting the corrections in place, and taking them away. This needs no native module."""

import inspect
from typing import Any

from .._corrections import hooks
from .._torch import decisions

_attributes: list[tuple[object, str, object, Any]] = []  # owner, name, our value, and the one before
_handlers: list[tuple[Any, object, Any]] = []


def _held(owner: object, name: str) -> Any:
    """Of a class, a static method as it is stored."""
    return inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)


def apply() -> None:
    undo()
    try:
        for owner, name, value in list(hooks.patches()):
            _attributes.append((owner, name, value, _held(owner, name)))
            setattr(owner, name, value)
        for op, handler in list(hooks.handlers()):
            _handlers.append((op, handler, decisions.handlers.get(op)))
            decisions.handlers[op] = handler
        hooks.switch(True)
    except BaseException:
        undo()
        raise


def undo() -> None:
    """What someone else has put in front of ours stays. Ours then passes their calls on to torch."""
    if _attributes:
        hooks.switch(False)
    while _handlers:
        op, handler, original = _handlers.pop()
        if decisions.handlers.get(op) is handler:
            del decisions.handlers[op]
            decisions.handlers.update({} if original is None else {op: original})
    while _attributes:
        owner, name, value, original = _attributes.pop()
        if _held(owner, name) is value:
            setattr(owner, name, original)
        if not _attributes:
            decisions.clear_torchs_caches()  # the one that is now back, too
