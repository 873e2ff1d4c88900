"""Which corrections and options the user has asked for. Importing this does not import torch."""

import os
import re
from collections.abc import Iterable

from .._corrections import kinds
from .._corrections.kinds import Kind
from . import support

_VARIABLE = "DTENSOR_DISPATCH_SKIP_CORRECTIONS"


def from_arguments(corrections: bool | None, skip: str | Iterable[str] | None) -> frozenset[Kind] | None:
    """None if they leave the choice as it is."""
    if corrections not in (None, True, False):
        hint = "To turn off only some, name them in skip_corrections."
        raise TypeError(f"corrections must be True, False or None, got {corrections!r}. {hint}")
    skipped = frozenset() if skip is None else _named(skip, "skip_corrections")
    if corrections is None and skip is None:
        return None
    return kinds.ALL - skipped if corrections is None or corrections else frozenset()


def merging(wanted: bool | None) -> bool | None:
    if wanted not in (None, True, False):
        raise TypeError(f"merge_collectives must be True, False or None, got {wanted!r}")
    return None if wanted is None else bool(wanted)


def allowed_by_environment() -> frozenset[Kind]:
    skipped = _named(os.environ.get(_VARIABLE, ""), _VARIABLE)
    return frozenset() if support.corrections_turned_off() else kinds.ALL - skipped


def _named(names: str | Iterable[str], setting: str) -> frozenset[Kind]:
    texts = list(names) if isinstance(names, Iterable) and not isinstance(names, str | bytes | dict) else [names]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{setting} must be a name or a list of names, got {names!r}")
    words = {word.replace("-", "_") for text in texts for word in re.findall(r"[^\s,;'\"\[\]]+", str(text).upper())}
    if unknown := sorted(word.lower() for word in words - Kind.__members__.keys()):
        raise ValueError(
            f"{setting} names {', '.join(unknown)}, but the corrections are {', '.join(kinds.labels(Kind))}"
        )
    return frozenset(Kind[word] for word in words)
