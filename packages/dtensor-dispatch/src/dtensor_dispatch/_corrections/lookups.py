"""Lookups in a sharded table.

torch leaves the rows that other ranks own as garbage, and keeps a mask of them in the placement until the result is
reduced. Equal calls share that placement, so a result may meet another's mask, or none. We zero the rows at once.
"""

import dataclasses
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from .. import _torch
from .._torch import DTensorSpec, decisions
from . import kinds
from .decisions import Decision, Handled, Remedy, Replicated
from .shares import replicated


class _AppliedMask(decisions.MaskBuffer):
    """It holds a mask only from the moment that the indices are made local until the rows have been looked up."""

    def __init__(self, op: _torch.Op) -> None:
        self.data = "applied"  # type: ignore[assignment]  # torch only asks whether there is any
        self.op, self.thread, self.unreduced = op, threading.local(), 0

    def materialize_mask(self, mask: torch.Tensor) -> None:
        self.thread.mask = mask
        self._count(1)

    def apply_mask(self, tensor: torch.Tensor) -> None:
        pass

    def release_mask(self) -> None:
        self._count(-1)

    def _count(self, change: int) -> None:
        """For the report alone. Stock is right as long as each lookup is reduced once, before the next."""
        if self.unreduced + change not in (0, 1):
            kinds.note(kinds.Kind.SHARED_MASK, self.op)
        self.unreduced = max(change, 0)

    def __deepcopy__(self, memo: Any) -> "_AppliedMask":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """As a mask of torch's that hides nothing and is never used up, so that stock can load it."""
        return decisions.MaskBuffer, (torch.tensor(False), 2**62)


# As on stock, equal calls give equal placements, by which some rules choose a collective. No cache may change that.
_masks: "weakref.WeakValueDictionary[Hashable, _AppliedMask]" = weakref.WeakValueDictionary()


def review(decision: Decision) -> Remedy:
    dims = [dim for spec in decision.results for dim, one in enumerate(spec.placements) if _is_mask(one)]
    if not dims or any(_is_mask(one) for spec in decision.given for one in spec.placements):
        return None
    if len(dims) > 1:  # torch would work out each mask as if the table were cut only once
        return Replicated(kinds.Kind.SHARED_MASK, dims[1:])
    placement = decision.results[0].placements[dims[0]]
    key = decision.op, repr([(spec.mesh.shape, spec.placements, spec.tensor_meta) for spec in decision.given])
    applied = decisions.with_mask(placement, _masks.setdefault(key, _AppliedMask(decision.op)))

    def replaced(spec: DTensorSpec) -> DTensorSpec:
        return decisions.placed(spec, [applied if _is_mask(one) else one for one in spec.placements])

    wanted = decisions.with_specs(decision.sharding.redistribute_schema, [replaced(spec) for spec in decision.used])  # type: ignore[arg-type]
    sharding = dataclasses.replace(
        decision.sharding, output_spec=replaced(decision.results[0]), redistribute_schema=wanted
    )

    # The mask must be worked out from the indices that this rank ends up with.
    indices, unmasked = decision.given[1], replicated(decision.used[1], dims)
    is_masked_last = indices.mesh.ndim == 1 or indices.placements == unmasked.placements

    def look_up(op: _torch.Op, args: Any, kwargs: Any) -> Any:
        call = decisions.describe_call(op, args, kwargs)
        if not is_masked_last:
            decisions.move_operand(call, 1, unmasked)
        result = decisions.run_as_decided(op, args, call, sharding)
        zero_foreign_rows([applied], _torch.local_of(result))
        return result

    return Handled(kinds.Kind.SHARED_MASK, look_up, replayed_as=sharding if is_masked_last else None)


def zero_foreign_rows(placements: Sequence[Any], rows: torch.Tensor) -> None:
    """Call this on the local result of a lookup."""
    for buffer in (placement.mask_buffer for placement in placements):
        if type(buffer) is _AppliedMask:
            mask = vars(buffer.thread).pop("mask")
            rows.masked_fill_(mask if mask.ndim == rows.ndim else mask.unsqueeze(-1), 0)


def _is_mask(placement: Any) -> bool:
    return type(placement) is _torch.MaskPartial
