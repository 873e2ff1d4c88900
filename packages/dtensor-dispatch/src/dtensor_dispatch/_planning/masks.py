"""The placement of a lookup in a sharded table, as by `embedding` or `gather`.

It is a partial sum with state. The lookup leaves in it a mask of the rows that other ranks hold, and the reduction
takes the mask out and zeroes those rows. Both steps stay torch's own code.
"""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch

from .. import _torch
from .._core import Layout, Opaque, Spec
from .ops.arguments import python_arguments
from .records import OpCall, OpPlan

# On stock, the results of equal calls have equal placements, and some rules choose a collective by that. So a rank
# that has dropped a plan must find the placement again, for as long as any result has it.
_in_use: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()


class Localise(NamedTuple):
    """The step that turns indices into this rank's own, and leaves the mask."""

    placement: Any
    start: int
    length: int

    def __call__(self, indices: torch.Tensor) -> torch.Tensor:
        return _torch.localise_indices(self.placement, indices, self.start, self.length)


class ZeroForeignRows(NamedTuple):
    """The step before the reduction."""

    placement: Any

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        _torch.use_up_mask(self.placement, rows)
        return rows


def is_mask(placement: object) -> bool:
    return isinstance(placement, Opaque) and type(placement.original) is _torch.MaskPartial


def made_by(call: OpCall, plan: OpPlan) -> list[Any]:
    """The masks in the plan that no operand has."""
    layouts = [*(spec and spec.layout for spec in plan.outputs), *plan.targets]
    given = _masks_in(spec.layout for spec in call.operands)
    return [mask for mask in _masks_in(layouts) if all(mask.original != other.original for other in given)]


def as_in_earlier_plans(call: OpCall, plan: OpPlan) -> OpPlan:
    kept: dict[Any, Any] = {}  # by torch's placement, which may have several copies
    for mask in made_by(call, plan):
        key = *_as_stock_caches(call), mask.original.offset_dim, len(kept)
        if mask.original not in kept:
            kept[mask.original] = _in_use.setdefault(key, mask.original)
    if not kept:
        return plan

    def replaced(layout: Layout) -> Layout:
        placements = [
            Opaque(kept.get(p.original, p.original)) if isinstance(p, Opaque) else p for p in layout.placements
        ]
        return Layout(layout.mesh, placements, layout.shard_order, layout.strides_encode_order)

    outputs = [spec and Spec(replaced(spec.layout), spec.shape, spec.stride, spec.dtype) for spec in plan.outputs]
    return plan._replace(outputs=tuple(outputs), targets=tuple(layout and replaced(layout) for layout in plan.targets))


def forget() -> None:
    """As when torch's cache is cleared, later lookups start afresh even if an earlier one was never reduced."""
    _in_use.clear()


def _as_stock_caches(call: OpCall) -> tuple[Hashable, ...]:
    """What tells calls apart in torch's cache: how many arguments they give, and those that the rule calls static."""
    op = call.signature.op
    args, kwargs = python_arguments(op, call.arguments)
    info = _torch.op_schema(op, (), {}).schema_info
    static = info and (args[info.static_argnum :], [kwargs.get(name) for name in info.static_kwargkey or ()])
    return op, *call.operands, len(args), repr(static)


def _masks_in(layouts: Iterable[Layout | None]) -> list[Any]:
    return [placement for layout in layouts if layout for placement in layout.placements if is_mask(placement)]
