"""Telling ranks that they chose different corrections, and so would make different collectives.

The first rank to use a mesh leaves its choice in the process group's store, and the others compare theirs with it. That
takes no collective, and no one waits, since a peer may not run us at all. Ranks change their choice at different
moments, so each compares its second choice with the others' second, and so on.
"""

import contextlib
import dataclasses
import weakref
import zlib
from typing import Any

from .. import _torch
from .._torch import decisions
from . import kinds


@dataclasses.dataclass
class _Standing:
    """This rank's, among the ranks of one mesh."""

    chosen: frozenset[kinds.Kind] | None = None
    changes: int = 0
    uses: int = 0
    other: str | None = None  # a choice that differs


_standings: "weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], _Standing]]" = weakref.WeakKeyDictionary()


def check(mesh: _torch.DeviceMesh) -> None:
    """Call this whenever something is decided for a mesh."""
    world = decisions.world_with_peers()
    if world is None or mesh.size() < 2 or kinds.is_rehearsing() or mesh.get_coordinate() is None:
        return
    ranks = tuple(sorted(decisions.members_of(mesh)))
    standing = _standings.setdefault(world, {}).setdefault(ranks, _Standing())
    if standing.chosen != kinds.chosen:
        standing.chosen, standing.changes, standing.uses, standing.other = kinds.chosen, standing.changes + 1, 0, None
    standing.uses += 1
    own = _in_words(kinds.chosen)
    # The first rank learns of a difference only by asking again. It does so ever more rarely, to spare the store.
    if standing.other is None and standing.uses.bit_count() == 1:
        key = f"dtensor_dispatch/corrections/{zlib.crc32(repr(ranks).encode())}/{standing.changes}"
        with contextlib.suppress(RuntimeError):  # the store is gone once the rank that holds it has ended
            standing.other = _exchange(decisions.store_of(world), key, own)
    if standing.other is not None:
        raise RuntimeError(
            f"The ranks of {mesh} chose different corrections in dtensor-dispatch, and would fall out of step: "
            f"this one has {own}, and another has {standing.other}. Give every rank the same `corrections` and "
            "`skip_corrections` in enable(), and the same DTENSOR_DISPATCH_CORRECTIONS and "
            "DTENSOR_DISPATCH_SKIP_CORRECTIONS."
        )


def _in_words(chosen: frozenset[kinds.Kind]) -> str:
    if chosen in (kinds.ALL, frozenset()):
        return "all on" if chosen else "all off"
    return f"all on but {', '.join(kinds.labels(kinds.ALL - chosen))}"


def _exchange(store: Any, key: str, own: str) -> str | None:
    """Another rank's choice, if one is known to differ."""
    first: str = store.compare_set(key, "", own).decode()
    if first != own:
        store.set(f"{key}/other", own)
        return first
    return store.get(f"{key}/other").decode() if store.check([f"{key}/other"]) else None
