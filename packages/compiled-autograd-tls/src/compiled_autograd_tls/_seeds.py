"""Gradients for our own roots, which show from outside that their backward is past the engine's hook.

A node may wait for long in the queue of a device, so a hook on it would tell too late. But the
engine holds one reference to a gradient while it checks its arguments, and takes a second only to
queue the root, which is after it has read its hook. So each backward has a seed to itself.
"""

import torch

from . import _torch


class Seeds:
    def __init__(self) -> None:
        self._zero = torch.zeros((), device="cpu")
        self._returned: list[torch.Tensor] = []

    def take(self) -> torch.Tensor:
        try:
            seed = self._returned.pop()
        except IndexError:
            return _torch.unobserved_alias(self._zero)
        # A device's thread may outlast the backward that it worked for.
        return self.take() if _torch.native_references(seed) else seed

    def give_back(self, seed: torch.Tensor) -> None:
        self._returned.append(seed)


def is_queued(seed: torch.Tensor) -> bool:
    return _torch.native_references(seed) > 1
