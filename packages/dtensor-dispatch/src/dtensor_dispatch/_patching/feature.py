"""A feature: one thing that we do in torch's stead, with all of torch that it depends on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .._errors import FOLDER, PACKAGE
from . import fingerprint
from .patches import Patches

if TYPE_CHECKING:
    from .._engine._native import Watch


@dataclass(eq=False)
class Feature:
    """`replaces`, `mirrors` and `wraps` are places, as `fingerprint.py` writes them."""

    name: str
    install: Callable[[Patches], object] = lambda patches: None
    replaces: tuple[str, ...] = ()  # ours goes in their place. If one has changed, the feature is not installed.
    mirrors: tuple[str, ...] = ()  # we do what they would. While one is changed, the feature stands aside.
    wraps: tuple[str, ...] = ()  # we pass each call on to them, so they may change
    also: str = ""  # what it replaces that is no place, for the docs
    releases: tuple[str, ...] = ()  # that it was written for, if not all that are tested
    check: Callable[[], bool] | None = None  # a self-check, which keeps it on although torch has changed

    # The installer sets these.
    watch: "Watch | None" = field(default=None, init=False)
    problem: str | None = field(default=None, init=False)  # why it is not installed

    def holds(self) -> bool:
        """Whether it is installed, and nothing that it mirrors has changed. Native code asks the watch itself."""
        return self.watch is not None and not self.watch.stands_aside()

    def changed(self, places: tuple[str, ...]) -> list[str]:
        return fingerprint.changed(places, self.releases, _behind_ours)

    def is_for_this_torch(self) -> bool:
        return not self.releases or fingerprint.installed_release() in self.releases

    def why_off(self) -> str | None:
        if self.problem is None and self.watch is not None and not self.watch.is_off and not self.holds():
            return describe_change(self.changed(self.mirrors))
        return self.problem


def describe_change(places: list[str]) -> str:
    first, more = places[0].replace(":", "."), f" and {len(places) - 1} more" * (len(places) > 1)
    return f"{first}{more} changed, by a patch or in this build of torch"


def _behind_ours(place: str) -> Any:
    value = fingerprint.stored_at(place)
    while _is_ours(function := fingerprint.function_in(value)):
        value = getattr(function, "__wrapped__", None)
    return value


def _is_ours(function: Any) -> bool:
    """A compiled function has our globals. One of torch's whose code we have swapped has our file."""
    module = str(getattr(function, "__globals__", {}).get("__name__"))
    filename = str(getattr(getattr(function, "__code__", None), "co_filename", ""))
    return module.startswith(f"{PACKAGE}.") or filename.startswith(FOLDER)
