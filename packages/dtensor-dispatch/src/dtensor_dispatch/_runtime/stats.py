"""How calls were served."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .switch import state

if TYPE_CHECKING:
    from ..native._native import Counters


@dataclass(frozen=True)
class Stats:
    """A snapshot of this process, counted since the last `reset_stats()`."""

    hits: int
    """Calls that replayed a plan."""
    misses: int
    """Calls that had to make their plan first."""
    fallbacks: Mapping[tuple[str, str], int]
    """Calls that went to torch's own path, by op and reason."""
    resized: int
    """The hits whose plan had to be fitted to new sizes."""
    size: int
    """Plans in the cache now."""
    specs: int
    """Specs in the cache now."""
    evictions: int
    """Plans dropped to keep within the limit."""
    limit: int
    """The most plans, and the most specs, that are kept."""
    taken_apart: Mapping[tuple[str, str], int] = field(default_factory=dict)
    """Calls of composite ops and layers that did not run as one plan, by name and reason. Their parts count above."""
    verified: int = 0
    """Plans that `verify` has checked against torch."""


def all_counters() -> "list[Counters]":
    return [] if state.installed is None else state.installed.loop.all_counters()


def stats() -> Stats:
    counted, loop = all_counters(), state.installed and state.installed.loop
    fallbacks = {(one.name, reason): count for one in counted for reason, count in one.fallbacks.copy().items()}
    apart = {(one.name, reason): count for one in counted for reason, count in one.taken_apart.copy().items()}
    return Stats(
        hits=sum(one.hits for one in counted),
        misses=sum(one.misses for one in counted),
        fallbacks=collections.Counter(fallbacks),
        resized=sum(one.resized for one in counted),
        size=loop.plan_count if loop else 0,
        specs=loop.spec_count if loop else 0,
        evictions=loop.evictions if loop else 0,
        limit=state.cache_limit,
        taken_apart=collections.Counter(apart),
        verified=state.installed.planner.verified if state.installed else 0,
    )


def reset_stats() -> None:
    """Set every count to zero. Plans are kept."""
    if state.installed is not None:
        state.installed.loop.reset_counters()
        state.installed.planner.reset_counts()
