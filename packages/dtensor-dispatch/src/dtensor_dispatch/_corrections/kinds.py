"""The kinds of fault, and the record of which have come up. Importing this does not import torch."""

import enum
import inspect
import os
import sys
import warnings
from typing import Any

from .._errors import PACKAGE, WrongResultWarning


class Kind(enum.Enum):
    """`tests/corrections/faults.py` has examples of each, with the versions of torch that get them wrong."""

    MEAN = "a mean of each rank's mean"
    PARTIAL = "a partial tensor taken for its value"
    LOST_WRITE = "a write to a redistributed copy"
    CONVOLUTION = "a convolution in a layout that its handler does not expect"
    FLATTENED_GATHER = "an uneven gather over a flattened mesh"
    EMPTY_SHARD = "an empty or short shard that makes only some ranks raise"
    SHARED_MASK = "two lookups that share a mask"
    PARTIAL_NUMBER = "one rank's share read as a number"
    SPLIT = "a dimension that is sharded where the op needs all of it"


applied: dict[tuple[Kind, str], bool] = {}  # by kind and op: whether it was put right, rather than warned of
_warned_at: set[tuple[Kind, str, int]] = set()


def note(kind: Kind, op: object) -> None:
    applied.setdefault((kind, str(op)), True)


def warn(kind: Kind, op: object, message: str) -> None:
    """Once for each line of the user's, whatever Python's filters have forgotten."""
    applied[kind, str(op)] = False
    folders = tuple(os.path.dirname(str(sys.modules[name].__file__)) + os.sep for name in ("torch", PACKAGE))
    frame: Any = inspect.currentframe()
    level = 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(folders):
        frame, level = frame.f_back, level + 1
    site = kind, frame.f_code.co_filename, frame.f_lineno
    if site not in _warned_at:
        warnings.warn(message, WrongResultWarning, stacklevel=level)
        _warned_at.add(site)  # not reached if the warning is an error, which must then be raised each time


def forget() -> None:
    applied.clear()
    _warned_at.clear()
