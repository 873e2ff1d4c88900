"""Turning merging on and off."""

import types
from typing import Any

from .._corrections import agreement
from .._engine import lru
from .._patching.feature import Feature
from .._patching.installer import Installer
from .._patching.patches import Patches
from .._torch import decisions
from . import boundary, choice, gathers, layers, readers, steps


def _install(patches: Patches) -> None:
    patches.set(agreement, "options", agreement.options | {choice.OPTION})
    boundary.install(patches)
    steps.install(patches)


MERGING = Feature(
    choice.OPTION,
    _install,
    wraps=steps.CLIPPING,
    also="While it is chosen: `apply` of the boundary's autograd functions, and hooks around every optimizer's step",
)
_installer = Installer([MERGING])
_FOR_THE_LOOP = types.SimpleNamespace(
    way_back=readers.way_back_of_wrapping,
    join=readers.join,
    feeds_one_linear=layers.feeds_one_linear,
    redistribute=boundary.redistribute,
    agree=choice.agree,
    latest=gathers.latest,
    option=choice.OPTION,
)


def choose(merges: bool, native: Any) -> None:
    """`native` is the module, or None if there is none."""
    if merges != choice.is_on():
        _installer.apply() if merges else _installer.undo()
        gathers.drop()
        choice.agreed.clear()
        lru.clear_all()  # ranks compare their choices when an op is next decided
        decisions.clear_torchs_caches()
    if native is not None:
        boundary.Native.call_behind = native.call_behind
        native.switch_merging(_FOR_THE_LOOP if choice.is_on() else None)
