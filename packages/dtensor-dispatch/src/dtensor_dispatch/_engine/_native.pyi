"""The classes that Python reads. The module is loaded from the build cache, and its `def`s describe themselves."""

from typing import final

@final
class Cost:
    """Of the fallbacks of one op, for one reason."""

    seconds: float
    line: str | None  # of the user's, the first time

@final
class Counters:
    """The counts of one op or boundary function."""

    name: str
    aliases: bool  # the op writes, or returns a view
    hits: int
    resized: int
    misses: int
    fallbacks: dict[str, int]  # by reason
    costs: dict[str, Cost]  # by reason
    taken_apart: dict[str, int]  # by reason
    # By the placements before and after.
    redistributions: dict[tuple[str, str], int]
    redistributed_bytes: dict[tuple[str, str], int]
    redistribution_lines: dict[tuple[str, str], str | None]

@final
class Sent:
    """The collectives of one kind from one line."""

    count: int
    bytes: int

@final
class Watch:
    """Tells whether a feature may run."""

    is_off: bool

    def look_again(self) -> None: ...
    def stands_aside(self) -> bool: ...
