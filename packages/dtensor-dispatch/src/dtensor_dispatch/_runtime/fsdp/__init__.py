"""The leaves of FSDP2 that are replaced while we are on."""

from collections.abc import Iterator

from ... import _torch


def patches() -> Iterator[_torch.Patch]:
    yield from ()
