"""What the planner has done since the counts were last reset. Importing this does not import torch."""

from typing import Any

seconds = 0.0
comparison: Any = None  # the latest result of `compare`
verified = 0
rank: int | None = None  # for a report after the process group is gone
is_verifying = False  # a bug in our planning is then raised, rather than counted as a fallback


def count_collective(kind: str, size: int) -> None:
    """For one that is no functional collective. While the loop is on, its own function takes this one's place."""
