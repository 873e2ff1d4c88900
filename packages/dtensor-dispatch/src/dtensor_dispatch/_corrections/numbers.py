"""`item()`, `float()` and `bool()` of a tensor whose value takes several ranks. Stock gives this rank's share.

Programs often log a loss on one rank alone, and a collective would leave that rank waiting, or pair up with another.
So the ranks first meet in the process group's store. The store settles, once for all of them, whether everyone came.
"""

import contextlib
import datetime
import math
import os
import threading
import weakref
import zlib
from typing import Any

from .. import _torch
from .._lines import users_frames
from .._torch import DTensorSpec, decisions
from . import agreement, kinds
from .decisions import Decision, Handled, Remedy, dtype_of
from .shares import replicated

PATIENCE = 10.0  # in seconds. Each earlier meeting adds one, so that a slow rank does not end a long run.
_MET, _GAVE_UP = b"met", b"gave up"
_closed: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()  # the world, by place


def review(decision: Decision) -> Remedy:
    is_share = any(not decision.given[0].placements[dim].is_replicate() for dim in decision.mesh_dims())
    return Handled(kinds.Kind.PARTIAL_NUMBER, _read_whole, warns_if_skipped=True) if is_share else None


def _read_whole(op: _torch.Op, args: Any, kwargs: Any) -> Any:
    [tensor] = args
    spec = _torch.spec_of(tensor)
    if obstacle := _obstacle(spec):
        raise RuntimeError(
            f"Reading a DTensor with placements {spec.placements} as a number takes all of its ranks, but {obstacle}. "
            "Call full_tensor() on every rank first, or to_local() if this rank's share is what you want."
        )
    kinds.note(kinds.Kind.PARTIAL_NUMBER, op)
    return op(_torch.local_of(decisions.moved(tensor, replicated(spec, range(spec.mesh.ndim)).placements)))


def _obstacle(spec: DTensorSpec) -> str | None:
    if kinds.is_rehearsing():
        return None
    if decisions.is_making_a_graph():
        return "a compiled graph cannot tell whether the others run it"
    if (world := decisions.world_with_peers()) is None or decisions.is_tracing():  # nothing would really be sent
        return None
    if threading.current_thread() is not threading.main_thread():
        return "outside the main thread, they might not reduce it in the same order"
    return None if _meet(world, *_place_of(spec)) else "not all of them came to this line in time"


def _place_of(spec: DTensorSpec) -> tuple[str, int]:
    """A key that only the ranks which reduce this tensor through the same calls share, and their number."""
    lines = [(os.path.basename(frame.f_code.co_filename), frame.f_lineno) for frame in users_frames()]
    whole = [placement.is_replicate() for placement in spec.placements]
    peers = [at if is_whole else None for is_whole, at in zip(whole, spec.mesh.get_coordinate() or (), strict=True)]
    facts = lines, agreement.life_of(spec.mesh), decisions.members_of(spec.mesh), peers, dtype_of(spec)
    count = math.prod(size for is_whole, size in zip(whole, spec.mesh.shape, strict=True) if not is_whole)
    return f"dtensor_dispatch/numbers/{zlib.crc32(repr(facts).encode())}", count


def _meet(world: Any, place: str, count: int) -> bool:
    """After one failure, a place is closed for good: a late rank would otherwise meet the others' next call."""
    if _closed.get(place) is world:
        return False
    store, verdict = decisions.store_of(world), _GAVE_UP
    with contextlib.suppress(RuntimeError):  # the store is gone once the rank that holds it has ended
        meetings, arrived = divmod(store.add(place, 1) - 1, count)
        key, is_last = f"{place}/{meetings}", arrived == count - 1
        if is_last:
            store.delete_key(f"{place}/{meetings - 1}")
        else:
            with contextlib.suppress(RuntimeError):
                store.wait([key], min(datetime.timedelta(seconds=PATIENCE + meetings), store.timeout))
        verdict = store.compare_set(key, "", _MET if is_last else _GAVE_UP)
    if verdict != _MET:
        _closed[place] = world
    return verdict == _MET
