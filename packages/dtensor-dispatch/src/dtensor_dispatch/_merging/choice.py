"""Whether collectives are merged, and making sure that every rank has chosen so."""

import weakref

from .. import _torch
from .._corrections import agreement

OPTION = "merge_collectives"
BUCKET_BYTES = 25 * 2**20  # as DDP's

agreed: "weakref.WeakSet[_torch.DeviceMesh]" = weakref.WeakSet()


def is_on() -> bool:
    return OPTION in agreement.options


def agree(mesh: _torch.DeviceMesh) -> None:
    if mesh not in agreed:
        agreement.check_every_rank(mesh)
        agreed.add(mesh)
