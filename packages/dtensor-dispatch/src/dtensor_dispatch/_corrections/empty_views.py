"""Reshapes of a tensor that has no element, for which torch's search for matching dimensions may never end."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from .._torch import rules
from .._torch.frames import hidden_from_dynamo
from . import kinds


def grouping_finitely(group: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    def call(before: Sequence[Any], sizes: Sequence[Any]) -> Any:
        if not any(type(size) is int and size == 0 for size in before) or not kinds.is_on(kinds.Kind.RESHAPE):
            return group(before, sizes)
        after = rules.sizes_of_view(0, sizes)
        if _from_last_zero(before) == _from_last_zero(after):
            with contextlib.suppress(IndexError, ZeroDivisionError):
                return group(before, sizes)
        kinds.note(kinds.Kind.RESHAPE, "view")
        return rules.view_keeping_first(before, after)

    return call


def _from_last_zero(shape: Sequence[Any]) -> tuple[int, Any]:
    """torch multiplies sizes on either side until they match. It finds an end if both sides give the same here."""
    zeros = [dim for dim, size in enumerate(shape) if type(size) is int and size == 0]
    return len(zeros), math.prod(shape[max(zeros, default=0) + 1 :])
