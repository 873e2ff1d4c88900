"""Planning a long `stack`, such as the norms in `clip_grad_norm_`, without showing torch the whole list.

torch finds the common layout by merging the inputs' placements from left to right, so it
is enough to ask about each distinct pair of a running layout and a next input.
"""

import functools
import itertools
import operator

import torch

from ..._core import Spec
from ..._torch import rules
from ..lru import Lru
from ..records import OpCall, OpPlan
from ..shapes.size_readers import LONG_STACK
from .propagation import ask_torch

_known_pairs: Lru[OpPlan] = Lru()


def is_long_stack(call: OpCall) -> bool:
    specs = call.operands
    if len(specs) < LONG_STACK or call.signature.op is not torch.ops.aten.stack.default:
        return False
    first = specs[0]
    return (
        len(first.shape) <= 2  # so that the result is contiguous, whatever the inputs' strides
        and not rules.has_foreign_rule(call.signature.op)
        and all(
            (spec.shape, spec.dtype, spec.layout.mesh) == (first.shape, first.dtype, first.layout.mesh)
            and not spec.layout.strides_encode_order
            and all(list(dims) == sorted(dims) for _, dims in spec.layout.shard_order)
            for spec in set(specs)
        )
    )


def plan_long_stack(call: OpCall) -> tuple[OpPlan, bool]:
    """The plan, and whether torch had to be asked about any pair."""
    dim, asked_torch = call.arguments[1], False

    @functools.cache
    def pair(left: Spec, right: Spec) -> OpPlan:
        nonlocal asked_torch
        if known := _known_pairs.get((left, right, dim)):
            return known
        asked_torch = True
        plan, _ = ask_torch(OpCall(call.signature, [[left, right], dim], [left, right], call.meshes[:1]))
        if plan.cacheable:
            _known_pairs.put((left, right, dim), plan)
        return plan

    common = call.operands[0]
    for spec in itertools.chain(call.operands[1:], [None]):
        plan = pair(common, spec or common)
        if plan.fallback_reason is not None:
            return plan, True
        if plan.targets and plan.targets[0]:
            common = Spec(plan.targets[0], common.shape, common.stride, common.dtype)

    [two] = plan.outputs
    assert two is not None
    shape = list(two.shape)
    shape[dim] = len(call.operands)
    strides = list(itertools.accumulate([max(size, 1) for size in shape[:0:-1]], operator.mul, initial=1))[::-1]
    targets = tuple(None if spec.layout is common.layout else common.layout for spec in call.operands)
    return OpPlan((Spec(two.layout, shape, strides, two.dtype),), targets if any(targets) else ()), asked_torch
