"""The placement of a lookup in a sharded table, as by `embedding` or `gather`.

It is a partial sum with state. The lookup leaves in it a mask of the rows that other ranks hold, and the reduction
takes the mask out and zeroes those rows.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from .. import _torch
from .._core import Layout, Opaque
from .._torch import rules
from .records import OpCall, OpPlan


@dataclass(frozen=True)
class Localise:
    """The step that turns indices into this rank's own, and leaves the mask."""

    placement: Any
    start: int
    length: int

    def __call__(self, indices: torch.Tensor) -> torch.Tensor:
        own = indices - self.start
        mask = own.clamp(0, max(self.length - 1, 0)) != own
        self.placement.mask_buffer.materialize_mask(mask)
        return own.masked_fill_(mask, 0)


@dataclass(frozen=True)
class ZeroForeignRows:
    """The step before the reduction."""

    placement: Any

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        rules.use_up_mask(self.placement, rows)
        torch.autograd.graph.increment_version(rows)  # steps run below the kernels that would
        return rows


def mask_in(placement: object) -> Any:
    """torch's placement, or None if this is no mask."""
    original = placement.original if isinstance(placement, Opaque) else None
    return original if type(original) is _torch.MaskPartial else None


def made_by(call: OpCall, plan: OpPlan) -> list[Any]:
    """The masks in the plan that no operand has."""
    layouts = [*(spec.layout for spec in plan.outputs if spec), *plan.targets]
    given = _masks_in(spec.layout for spec in call.operands)
    return [mask for mask in _masks_in(layouts) if all(mask.original != other.original for other in given)]


def _masks_in(layouts: Iterable[Layout | None]) -> list[Any]:
    return [one for layout in layouts if layout for one in layout.placements if mask_in(one) is not None]
