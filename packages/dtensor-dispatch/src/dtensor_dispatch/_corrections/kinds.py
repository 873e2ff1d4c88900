"""The kinds of fault, and the record of which have come up. Importing this does not import torch."""

import enum
import warnings
from typing import NamedTuple

from .._errors import WrongResultWarning
from .._lines import line_of, users_frame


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
    DIVIDED_INTEGER = "an integer that is divided among the ranks"
    MISFIT = "shards that do not fit the op's other sizes"
    TIE = "a tie that each rank breaks by its own hash seed"


class Outcome(NamedTuple):
    corrected: bool  # rather than warned of
    line: str | None  # of the user's, the first time


applied: dict[tuple[Kind, str], Outcome] = {}  # by kind and op
_warned_at: set[tuple[Kind, str | None]] = set()


def note(kind: Kind, op: object) -> None:
    if (kind, str(op)) not in applied:
        applied[kind, str(op)] = Outcome(True, line_of(users_frame()[0]))


def warn(kind: Kind, op: object, message: str) -> None:
    """Once for each line of the user's, whatever Python's filters have forgotten."""
    frame, level = users_frame()
    line = line_of(frame)
    if applied.get((kind, str(op)), Outcome(True, None)).corrected:
        applied[kind, str(op)] = Outcome(False, line)
    if (kind, line) not in _warned_at:
        warnings.warn(message, WrongResultWarning, stacklevel=level)
        _warned_at.add((kind, line))  # not reached if the warning is an error, which must then be raised each time


def forget() -> None:
    applied.clear()
    _warned_at.clear()
