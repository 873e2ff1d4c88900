"""The leaves of FSDP2 that are replaced while we are on.

A leaf is a function that FSDP2 calls for each module or parameter in each step. Ours does the usual case with less
Python, and returns `NotImplemented` for any other, before any side effect. Streams and collectives stay torch's.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ... import _torch

if TYPE_CHECKING:
    from ...native._native import Loop


def patches(loop: "Loop") -> Iterator[_torch.Patch]:
    try:
        from . import leaves
    except (ImportError, AttributeError, KeyError):  # FSDP2 has changed, which the rest of the package can bear
        return
    yield from leaves.patches(loop)
