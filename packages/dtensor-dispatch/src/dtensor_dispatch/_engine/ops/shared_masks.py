"""Giving the same mask to the lookups that would share one on stock, where it lives in a cache for each thread."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any

from ..._core import Layout, Opaque, Spec
from ..._torch import rules
from .. import lru
from ..masks import made_by
from ..records import OpCall, OpPlan
from .arguments import python_arguments

# On stock, the results of equal calls have equal placements, and some rules choose a collective by that. So a rank
# that has dropped a plan must find the placement again, for as long as any result has it.
_in_use: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()
_thread = threading.local()
# As when torch's cache is cleared, later lookups then start afresh, even if an earlier one was never reduced.
lru.clearers.append(_in_use.clear)


def as_in_earlier_plans(call: OpCall, plan: OpPlan) -> OpPlan:
    masks = [mask.original for mask in made_by(call, plan)]
    if not masks:
        return plan
    call_key = _as_stock_caches(call)
    kept: dict[Any, Any] = {}  # by torch's placement, which may have several copies
    for mask in masks:
        if mask not in kept:
            kept[mask] = _in_use.setdefault((*call_key, mask.offset_dim, len(kept)), mask)

    def replaced(layout: Layout) -> Layout:
        placements = [
            Opaque(kept.get(p.original, p.original)) if isinstance(p, Opaque) else p for p in layout.placements
        ]
        return Layout(layout.mesh, placements, layout.shard_order, layout.strides_encode_order)

    outputs = [spec and Spec(replaced(spec.layout), spec.shape, spec.stride, spec.dtype) for spec in plan.outputs]
    targets = tuple(layout and replaced(layout) for layout in plan.targets)
    return plan._replace(outputs=tuple(outputs), targets=targets, masks=tuple(kept.values()))


def _as_stock_caches(call: OpCall) -> tuple[Hashable, ...]:
    """What tells calls apart in torch's cache: the thread, the number of arguments, and the rule's static ones."""
    op = call.signature.op
    args, kwargs = python_arguments(op, call.arguments)
    info = rules.op_schema(op, (), {}).schema_info
    static = info and (args[info.static_argnum :], [kwargs.get(name) for name in info.static_kwargkey or ()])
    thread = vars(_thread).setdefault("token", object())  # its number could pass to a later one
    return thread, op, *call.operands, len(args), repr(static)
