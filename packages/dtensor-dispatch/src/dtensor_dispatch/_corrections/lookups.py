"""Lookups in a sharded table.

torch leaves the rows that other ranks own as garbage, and keeps a mask of them in the placement until the result is
reduced. Equal calls share that placement, so a result may meet another's mask, or none. We zero the rows at once.
"""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .. import _torch
from .._torch import DTensorSpec, decisions, storages
from .._torch.frames import hidden_from_dynamo
from . import kinds
from .decisions import Decision, Handled, Remedy, Replicated
from .shares import replicated


class _Seen:
    traced_lookup = False


class _AppliedMask(decisions.MaskBuffer):
    """It holds a mask only from the moment that the indices are made local until the rows have been looked up."""

    is_applied = True  # so the result is an ordinary partial sum

    def __init__(self, op: _torch.Op) -> None:
        self.data = "applied"  # type: ignore[assignment]  # torch only asks whether there is any
        self.op, self.thread, self.unreduced = op, threading.local(), 0

    def materialize_mask(self, mask: torch.Tensor) -> None:
        self.thread.mask, self.thread.compilation = mask, decisions.compilation()
        self._count(1)

    def apply_mask(self, tensor: torch.Tensor) -> None:
        """Stock raises here too. A graph would take such an input for reduced, since even `detach` may reduce it."""
        if decisions.compilation() not in (None, getattr(self.thread, "compilation", None)):
            raise RuntimeError("Redistribute the result of a sharded lookup before you pass it to a compiled function")

    def release_mask(self) -> None:
        self._count(-1)

    def _count(self, change: int) -> None:
        """For the report alone. Stock is right as long as each lookup is reduced once, before the next."""
        if self.unreduced + change not in (0, 1):
            kinds.note(kinds.Kind.SHARED_MASK, self.op)
        self.unreduced = max(change, 0)


# As on stock, equal calls give equal placements, by which some rules choose a collective. No cache may change that.
_masks: "weakref.WeakValueDictionary[Hashable, _AppliedMask]" = weakref.WeakValueDictionary()


def flattening_as_sum(stock: Callable[[_torch.DTensor], Any]) -> Callable[[_torch.DTensor], Any]:
    @hidden_from_dynamo
    def flatten(tensor: _torch.DTensor) -> Any:
        """A mask cannot be guarded or stored, so a lookup leaves a graph as an ordinary partial sum."""
        if _Seen.traced_lookup and type(_torch.local_of(tensor)) not in storages.PLAIN:
            spec = _torch.spec_of(tensor)
            if (changed := _as_plain_sum(spec)) is not spec:
                return decisions.flatten_as(stock, tensor, changed)
        return stock(tensor)

    return flatten


def review(decision: Decision) -> Remedy:
    if any(_is_applied(one) for spec in decision.given for one in spec.placements):
        # To bring another operand into a mask's placement, torch would take its values for indices.
        pairs = zip(decision.given, decision.used, strict=False)
        changes = (pair for given, used in pairs for pair in zip(given.placements, used.placements, strict=True))
        is_misread = any(is_mask(needs) and has != needs for has, needs in changes)
        return Handled(kinds.Kind.SHARED_MASK, _on_plain_sums) if is_misread else None
    dims = [dim for spec in decision.results for dim, one in enumerate(spec.placements) if is_mask(one)]
    if not dims or any(is_mask(one) for spec in decision.given for one in spec.placements):
        return None
    if len(dims) > 1:  # torch would work out each mask as if the table were cut only once
        return Replicated(kinds.Kind.SHARED_MASK, dims[1:])
    placement: Any = decision.results[0].placements[dims[0]]
    operands = repr([(spec.mesh.shape, spec.placements, spec.tensor_meta) for spec in decision.given])
    buffer = _masks.setdefault((decision.op, operands), _AppliedMask(decision.op))
    applied = _torch.MaskPartial(None, buffer, placement.offset_shape, placement.offset_dim)

    def replaced(spec: DTensorSpec) -> DTensorSpec:
        return decisions.placed(spec, [applied if is_mask(one) else one for one in spec.placements])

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


def _as_plain_sum(spec: DTensorSpec) -> DTensorSpec:
    return decisions.placed(spec, [_torch.Partial() if _is_applied(one) else one for one in spec.placements])


def drop_masks(op: _torch.Op, args: Any) -> bool:
    """Make the lookups among these operands the ordinary partial sums that they are. Return whether there were any."""
    tensors = [one for one in decisions.tree_leaves(args) if isinstance(one, _torch.DTensor)]
    masked = [tensor for tensor in tensors if any(map(_is_applied, tensor.placements))]
    for tensor in masked:
        kinds.note(kinds.Kind.SHARED_MASK, op)
        decisions.set_spec(tensor, _as_plain_sum(_torch.spec_of(tensor)))
    return bool(masked)


def _on_plain_sums(op: _torch.Op, args: Any, kwargs: Any) -> Any:
    drop_masks(op, args)
    return op(*args, **kwargs)


def zero_foreign_rows(placements: Sequence[Any], rows: torch.Tensor) -> None:
    """Call this on the local result of a lookup."""
    _Seen.traced_lookup |= type(rows) not in storages.PLAIN
    for buffer in (placement.mask_buffer for placement in placements):
        if type(buffer) is _AppliedMask:
            mask = vars(buffer.thread).pop("mask")
            rows.masked_fill_(mask if mask.ndim == rows.ndim else mask.unsqueeze(-1), 0)


def is_mask(placement: Any) -> bool:
    return type(placement) is _torch.MaskPartial


def _is_applied(placement: Any) -> bool:
    return is_mask(placement) and type(placement.mask_buffer) is _AppliedMask
