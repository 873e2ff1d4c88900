"""What keeps calls apart that would have been merged, and so must happen on every rank: a backward hook, or a write.

A rank that meets none cannot know, and sends as usual. So the first time, one that does waits to hear from the others,
and raises if it is alone. It has sent nothing out of step by then.
"""

import datetime
import weakref
from collections.abc import Iterable

import torch.distributed as dist

from .. import _torch
from .._corrections import agreement
from .._torch import decisions

PATIENCE = 30.0  # in seconds
HOOK = "a module's backward hook lies between a tensor and some of the layers that read it"
INPUT_WRITE = "an input was written to between two layers that gather it"
GRADIENT_WRITE = "a local gradient was written to between clipping and the step"

# By mesh and cause: whether the other ranks are known to have met it too.
known: "weakref.WeakKeyDictionary[_torch.DeviceMesh, dict[str, bool]]" = weakref.WeakKeyDictionary()


def announce(cause: str, mesh: _torch.DeviceMesh) -> None:
    if cause not in known.setdefault(mesh, {}) and (world := decisions.world_with_peers()) is not None:
        decisions.store_of(world).set(_key(cause, mesh, mesh.get_rank()), "")
        known[mesh][cause] = False


def require_of_all(cause: str, mesh: _torch.DeviceMesh, mesh_dims: Iterable[int]) -> None:
    """Of the ranks that this one sends to along those dimensions."""
    announce(cause, mesh)
    if known[mesh].get(cause, True):
        return
    peers = {rank for dim in mesh_dims for rank in dist.get_process_group_ranks(mesh.get_group(dim))}
    keys = [_key(cause, mesh, rank) for rank in peers]
    try:
        decisions.store_of(decisions.world_with_peers()).wait(keys, datetime.timedelta(seconds=PATIENCE))
    except RuntimeError as timeout:
        raise RuntimeError(
            f"With merge_collectives, {cause}. That takes one more collective, and not all the ranks of {mesh} have "
            f"done the same within {PATIENCE:g} seconds. Do so on every rank, or leave merge_collectives off."
        ) from timeout
    known[mesh][cause] = True


def _key(cause: str, mesh: _torch.DeviceMesh, rank: int) -> str:
    return f"{agreement.key_for_this_choice(mesh)}/{cause}/{rank}"
