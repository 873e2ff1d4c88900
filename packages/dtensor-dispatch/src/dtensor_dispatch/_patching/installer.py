"""Putting features in place, each only if torch is as it expects."""

import functools
from collections.abc import Sequence
from typing import Any

from .feature import Feature, describe_change
from .fingerprint import locate
from .patches import Patches

LACKING = (ImportError, AttributeError)  # how it shows that one of torch's private names is gone


class Installer:
    def __init__(self, features: Sequence[Feature], native: Any = None) -> None:
        self.features, self._native = features, native
        self._applied: dict[Feature, Patches] = {}
        for feature in features if native else ():
            feature.watch = native.Watch(
                [(owner, name) for owner, name in map(locate, feature.mirrors) if owner is not None],
                functools.partial(feature.changed, feature.mirrors),
            )

    @property
    def is_applied(self) -> bool:
        return bool(self._applied)

    def could_install_more(self) -> bool:
        """As when a patch that kept a feature off has gone."""
        off = (one for one in self.features if one.problem)
        return not self._applied or any(not one.changed(one.replaces + one.mirrors) for one in off)

    def apply(self, is_tested: bool = True) -> None:
        """On a release that is not tested, every feature that can check itself does."""
        doubts = {}
        for feature in self.features:
            changed = feature.changed(feature.replaces + feature.mirrors)  # which spares the first step reading them
            if feature.watch is not None:
                feature.watch.look_again()
                if not feature.releases:  # else all its places must be those of one release
                    changed = feature.changed(feature.replaces)  # the watch judges the mirrors, on each call
            feature.problem = describe_change(changed) if changed and not feature.check else None
            if feature.check and (changed or not is_tested):
                doubts[feature] = describe_change(changed) if changed else "this torch is untested"
        try:
            self.install()
            for feature, doubt in doubts.items():
                if feature.check and not feature.problem and not feature.check():
                    feature.problem = f"{doubt}, and its self-check fails"
            if any(feature.problem for feature in doubts):
                self.install()
        except BaseException:
            self.undo()
            raise

    def undo(self) -> None:
        for feature, patches in reversed(self._applied.items()):
            if feature.watch is not None:
                feature.watch.is_off = True
            patches.undo()
        self._applied.clear()

    def install(self) -> None:
        """Those in which `apply` has found no problem."""
        self.undo()  # in case the last was interrupted
        for feature in (feature for feature in self.features if not feature.problem):
            patches = self._applied[feature] = Patches(self._native)
            try:
                feature.install(patches)
            except LACKING as error:
                feature.problem = f"this torch lacks something that it uses ({error})"
                patches.undo()
            if feature.watch is not None:
                feature.watch.is_off = feature.problem is not None
