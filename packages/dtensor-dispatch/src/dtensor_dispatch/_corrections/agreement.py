"""Telling ranks that they chose different corrections or merging, and so would make different collectives.

The first rank to use a mesh leaves its choice in the process group's store, and the others compare theirs with it. That
takes no collective, and no one waits, since a peer may not run us at all.

Ranks change their choice at different moments, so each compares its second choice with the others' second, and so on.
A peer may never make that change. So before the change first has an effect, a rank waits for those known to run us.
"""

import contextlib
import dataclasses
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from .. import _torch
from .._torch import decisions
from . import kinds


@dataclasses.dataclass
class _Standing:
    """This rank's, among the ranks of one mesh. A store may outlive its process group, so the count of choices does."""

    ranks: tuple[int, ...]
    world: Callable[[], Any] = lambda: None
    chosen: frozenset[object] | None = None
    choices: int = 0
    first_choice: int = 0  # in this world
    life: int = 0  # how many worlds this rank has used the mesh in, counting those of earlier processes
    uses: int = 0
    unconfirmed: frozenset[object] = frozenset()  # changed here, and perhaps not by the peers
    other: str | None = None  # a choice that differs

    def key(self, choice: int) -> str:
        return f"dtensor_dispatch/corrections/{zlib.crc32(repr(self.ranks).encode())}/{choice}"


_standings: dict[tuple[int, ...], _Standing] = {}
options: frozenset[str] = frozenset()  # of `enable()`, beside the corrections, that change the collectives


def is_on(kind: kinds.Kind | None, mesh: _torch.DeviceMesh) -> bool:
    """Ask this where the correction would apply."""
    check(mesh, kind)
    return kinds.is_on(kind)


def check(mesh: _torch.DeviceMesh, applying: kinds.Kind | None = None) -> bool:
    """Call this whenever something is decided for a mesh. Return whether a peer may still have an earlier choice."""
    world = decisions.world_with_peers()
    if world is None or mesh.size() < 2 or kinds.is_rehearsing() or mesh.get_coordinate() is None:
        return False
    ranks = decisions.members_of(mesh)
    standing = _standings.get(ranks) or _Standing(ranks)
    if standing.world() is not world:
        standing = _standings[ranks] = _Standing(
            ranks, weakref.ref(world), None, standing.choices, standing.choices + 1
        )
    with contextlib.suppress(RuntimeError):  # the store is gone once the rank that holds it has ended
        _compare(decisions.store_of(world), standing, applying)
    if standing.other is not None:
        raise RuntimeError(
            f"The ranks of {mesh} chose different corrections or options in dtensor-dispatch, and would fall out of "
            f"step: this one has {_in_words()}, and another has {standing.other}. Give every rank the same "
            "`corrections`, `skip_corrections` and `merge_collectives` in enable(), the same DTENSOR_DISPATCH_ "
            "variables, and the same torch: enable() warns if that turns one off."
        )
    return bool(standing.unconfirmed)


def check_every_rank(mesh: _torch.DeviceMesh) -> None:
    """For a choice that no rank may lack. It waits until all have used the mesh, so call it before a collective."""
    check(mesh)
    world, standing = decisions.world_with_peers(), _standings.get(decisions.members_of(mesh))
    if world is not None and standing is not None and standing.world() is world:
        store = decisions.store_of(world)
        standing.other = _wait_for(standing.ranks, store, standing) or _exchange(store, standing.key(standing.choices))
        check(mesh)


def life_of(mesh: _torch.DeviceMesh) -> int:
    """For keys in the store that must not outlast a process group or a restart. The mesh's ranks get the same."""
    check(mesh)
    return _standings[decisions.members_of(mesh)].life


def _compare(store: Any, standing: _Standing, applying: kinds.Kind | None) -> None:
    standing.life = standing.life or store.add(f"{standing.key(0)}/lives/{dist.get_rank()}", 1)
    chosen = kinds.chosen | options
    is_new = standing.chosen != chosen
    if is_new:
        standing.unconfirmed |= frozenset() if standing.chosen is None else standing.chosen ^ chosen
        standing.chosen, standing.choices, standing.uses, standing.other = chosen, standing.choices + 1, 0, None
    standing.uses += 1
    # The first rank learns of a difference only by asking again. It does so ever more rarely, to spare the store.
    if standing.other is None and standing.uses.bit_count() == 1:
        standing.other = _exchange(store, standing.key(standing.choices))
    if is_new:
        store.set(f"{standing.key(standing.choices)}/{dist.get_rank()}", "")
    if standing.other is None and applying in standing.unconfirmed:
        peers = [rank for rank in standing.ranks if store.check([f"{standing.key(standing.first_choice)}/{rank}"])]
        standing.other = _wait_for(peers, store, standing) or _exchange(store, standing.key(standing.choices))
        standing.unconfirmed = frozenset()


def _in_words() -> str:
    skipped = kinds.labels(kinds.ALL - kinds.chosen)
    corrections = "all off" if not kinds.chosen else f"all on but {', '.join(skipped)}" if skipped else "all on"
    return " with ".join([corrections, *sorted(options)])


def _exchange(store: Any, key: str) -> str | None:
    """Another rank's choice, if one is known to differ."""
    own = _in_words()
    first: str = store.compare_set(key, "", own).decode()
    if first != own:
        store.set(f"{key}/other", own)
        return first
    return store.get(f"{key}/other").decode() if store.check([f"{key}/other"]) else None


def _wait_for(peers: Sequence[int], store: Any, standing: _Standing) -> str | None:
    """None once they have made as many choices as this rank."""
    try:
        store.wait([f"{standing.key(standing.choices)}/{rank}" for rank in peers])
    except RuntimeError:  # at the store's timeout
        return "kept an earlier choice"
    return None
