"""Changes to torch that can be undone. What someone else has since put in front of ours stays."""

import functools
from collections.abc import Callable
from typing import Any

from .fingerprint import locate

_ABSENT = object()


class Patches:
    def __init__(self, native: Any) -> None:
        self.native = native  # the module, or None for the corrections
        self._undoings: list[Callable[[], object]] = []

    def wrap(self, place: str, make: Callable[[Any], Any]) -> None:
        """Put `make(stock)` in the place of `stock`, under its name. Ours must pass calls on while we are off."""
        owner, name = locate(place)
        stock = getattr(owner, name)
        ours = functools.update_wrapper(make(stock), stock, updated=() if isinstance(stock, type) else ("__dict__",))
        self.set(owner, name, staticmethod(ours) if isinstance(vars(owner).get(name), staticmethod) else ours)

    def set(self, owner: Any, name: str, value: Any) -> None:
        def held() -> Any:
            return vars(owner).get(name, _ABSENT) if isinstance(owner, type) else getattr(owner, name, _ABSENT)

        before = held()

        def undo() -> None:
            if held() is value:
                delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)

        self.on_undo(undo)
        setattr(owner, name, value)

    def set_item(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        before = table.get(key, _ABSENT)

        def undo() -> None:
            if table.get(key) is value:
                table.pop(key) if before is _ABSENT else table.update({key: before})

        self.on_undo(undo)
        table[key] = value

    def switch(self, switch: Callable[[bool], object]) -> None:
        self.on_undo(lambda: switch(False))
        switch(True)

    def on_undo(self, undo: Callable[[], object]) -> None:
        """Call this before the change. An interruption may make `undo` run without it, or twice."""
        self._undoings.append(undo)

    def undo(self) -> None:
        while self._undoings:
            self._undoings[-1]()
            self._undoings.pop()
