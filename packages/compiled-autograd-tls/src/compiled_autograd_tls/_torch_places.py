"""The functions of torch's that the package replaces or mirrors. It is one feature: no part works without the rest."""

from typing import Any

from ._patching import fingerprint

_MODULE = "torch._dynamo.compiled_autograd"

NAME = "per-thread compiled autograd"
REPLACES = fingerprint.places(_MODULE, "_enable _disable reset")
# These still run, and we rely on what they make and call. So other people's wrappers around them do no harm.
MIRRORS = (
    *fingerprint.places(_MODULE, "AutogradCompilerInstance.__init__ AutogradCompilerInstance.end_capture"),
    *fingerprint.places("torch.autograd.graph", "_engine_run_backward"),
)
_HIDDEN = object()


def locked_places() -> dict[str, list[str]]:
    """Each place, and the names of the features that name it."""
    return {place: [NAME] for place in (*REPLACES, *MIRRORS)}


def changed() -> list[str]:
    """Ask while no copy of the package is installed."""
    found = {place: _read(place) for place in locked_places()}
    return fingerprint.changed([place for place in found if found[place] is not _HIDDEN], read=found.get)


def _read(place: str) -> Any:
    value = fingerprint.stored_at(place)
    while place in MIRRORS and value not in (None, _HIDDEN) and _module_of(value) != place.partition(":")[0]:
        value = getattr(value, "__wrapped__", _HIDDEN)
    return value


def _module_of(function: Any) -> object:
    return getattr(function, "__globals__", {}).get("__name__")
