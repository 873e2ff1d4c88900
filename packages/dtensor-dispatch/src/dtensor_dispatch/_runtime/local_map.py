"""The shortcut of the function behind `local_map`. Removable once torch's costs little more than the boundary does."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from .. import _torch
from . import bypassed

if TYPE_CHECKING:
    from ..native._native import Loop, Shortcut


def shortcuts(loop: "Loop") -> Iterator["Shortcut"]:
    """None if the function is not the one we know."""
    body = _torch.local_map_body
    if not bypassed.is_patch(_torch.LOCAL_MAP_BODY, body):
        options = body.__code__.co_varnames[: body.__code__.co_argcount]
        if options in (_torch.LOCAL_MAP_OPTIONS, _torch.LOCAL_MAP_OPTIONS[:-1]):
            yield loop.local_map_shortcut(body, options)
