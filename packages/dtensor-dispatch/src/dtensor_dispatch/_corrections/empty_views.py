"""Reshapes of a tensor that has no element, for which torch's search for matching dimensions may never end."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from .._torch import rules
from .._torch.frames import hidden_from_dynamo
from . import kinds

_READS_FOR_A_DIMENSION = 64  # a search that ends takes a few


def grouping_finitely(group: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    def call(before: Sequence[Any], sizes: Sequence[Any]) -> Any:
        if not any(type(size) is int and size == 0 for size in before) or not kinds.is_on(kinds.Kind.RESHAPE):
            return group(before, sizes)
        after = rules.sizes_of_view(0, sizes)
        most = _READS_FOR_A_DIMENSION * (len(before) + len(after))
        with contextlib.suppress(IndexError, ZeroDivisionError):
            return group(_Limited(before, most), _Limited(after, most))
        kinds.note(kinds.Kind.RESHAPE, "view")
        return rules.view_keeping_ends(before, after)

    return call


class _Limited(tuple[Any, ...]):
    """A shape that can be read only so often. Each turn of torch's search reads one."""

    def __new__(cls, sizes: Sequence[Any], most: int) -> "_Limited":
        return super().__new__(cls, sizes)

    def __init__(self, sizes: Sequence[Any], most: int) -> None:
        self._reads = itertools.repeat(True, most)

    def __getitem__(self, dim: Any) -> Any:
        if not next(self._reads, False):
            raise IndexError(dim)
        return super().__getitem__(dim)
