"""What is known about each compiled graph."""

import itertools
import threading
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Explanation:
    graph: str
    """The function that the graph came from, and Dynamo's number for it."""
    path: Literal["direct", "specialised", "stock"]
    """Entered directly, or through Dynamo with the specialised wrapper, or with torch's wrapper."""
    reason: str

    def __str__(self) -> str:
        return f"{self.graph}: {self.path} ({self.reason})"


class Unsupported(Exception):
    """The graph keeps torch's wrapper. The message says why."""


clock = itertools.count(1)


@dataclass(slots=True)
class Usage:
    """Apart from `Graph`, so that a wrapper can write to it without keeping its graph listed."""

    last_run: int = 0  # by `clock`


@dataclass(eq=False)
class Graph:
    """A vendored copy of another version may meet one in Dynamo's cache, so fields keep their names."""

    name: str
    settings: object  # the compiler: equal for graphs that Dynamo would take from its cache in place of each other
    whole: bool  # it ends where its function returns
    frame_state: object  # Dynamo's, for the code object that the graph came from
    usage: Usage = field(default_factory=Usage)
    refusal: str | None = None
    notes: list[str] = field(default_factory=list)  # on the parts that are left to torch

    @property
    def note(self) -> str:
        return "; ".join(self.notes)


class _Activity(threading.local):
    collected: Any = None  # where this thread's new graphs are noted


activity = _Activity()


class Generation:
    """Changes whenever Dynamo's cache may have."""

    current = object()

    @classmethod
    def advance(cls) -> None:
        cls.current = object()
