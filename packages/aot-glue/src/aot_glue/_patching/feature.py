"""A feature is a part of the package that stands aside, by itself, when a function of torch's that it names changes."""

from dataclasses import dataclass
from typing import Any

import torch

from . import fingerprint

WATCHED = "aot_glue_watched"  # on a wrapper of ours, or of a vendored copy's, that only watches: what it wraps
_HIDDEN = object()


@dataclass(frozen=True)
class Feature:
    name: str
    replaces: tuple[str, ...] = ()  # ours runs in their place
    mirrors: tuple[str, ...] = ()  # ours repeats or skips their work, or reads what they make
    may_be_wrapped: tuple[str, ...] = ()  # those of either kind at which other people's wrappers do no harm

    def why_off(self) -> str | None:
        """Ask while compiling, and never on each call."""
        found = {place: self._read(place) for place in (*self.replaces, *self.mirrors) if _is_in_this_build(place)}
        changed = fingerprint.changed([place for place in found if found[place] is not _HIDDEN], read=found.get)
        return f"{self.name} is off, as torch has changed {', '.join(changed)}" if changed else None

    def is_on(self, notes: list[str]) -> bool:
        """If it is not, the reason is added to `notes`."""
        if (reason := self.why_off()) and reason not in notes:
            notes.append(reason)
        return reason is None

    def _read(self, place: str) -> Any:
        value = fingerprint.stored_at(place)
        while hasattr(value, WATCHED):
            value = getattr(value, WATCHED)
        while place in self.may_be_wrapped and value not in (None, _HIDDEN) and not _is_torchs(value):
            value = getattr(value, "__wrapped__", _HIDDEN)
        return value


def _is_in_this_build(place: str) -> bool:
    return torch.distributed.is_available() or not place.startswith("torch.distributed")


def _is_torchs(function: Any) -> bool:
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("torch.")
