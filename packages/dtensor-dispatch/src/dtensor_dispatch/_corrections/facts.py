"""Remembering something about a DTensor's values, for as long as nothing changes them."""

import functools
import weakref
from typing import Any

from .._torch import DTensor
from .._torch.frames import hidden_from_dynamo
from .._torch.storages import state_of

by_address: dict[int, Any] = {}  # of the local tensor's memory. A write by any DTensor op removes the entry.


def keep(tensor: DTensor, fact: object) -> None:
    state = state_of(tensor)
    by_address[state[0]] = weakref.ref(tensor, functools.partial(_drop, state[0])), state, fact


def recall(tensor: Any, if_written: object = None) -> Any:
    """`if_written` is for a write that was no DTensor op, and which other ranks may therefore not have made."""
    if type(tensor) is not DTensor or (kept := by_address.get((now := state_of(tensor))[0])) is None:
        return None
    reference, state, fact = kept
    return None if reference() is not tensor else fact if state == now else if_written


def forget(tensor: DTensor) -> None:
    by_address.pop(state_of(tensor)[0], None)


@hidden_from_dynamo
def _drop(address: int, reference: object) -> None:
    if by_address.get(address, [None])[0] is reference:
        del by_address[address]
