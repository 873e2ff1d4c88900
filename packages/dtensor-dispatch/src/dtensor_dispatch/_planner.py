"""What the native loop calls when it has no plan. It finds these functions by name."""

import collections
import contextlib
from collections.abc import Hashable
from typing import Any

import torch.distributed as dist

from . import _crossings, _stacks, _templates, _torch
from ._bypassed import BYPASSED, is_patch
from ._core import Spec, local_shape
from ._crossings import Crossing, backward_on_stock, stock_context
from ._decisions import Decision, Question
from ._failures import Failure, attempt, raise_own_bugs
from ._families import Pinned, no_new_sizes, read_sizes
from ._propagation import ask_torch, python_arguments
from ._routes import move_label, move_on_stock, route
from ._signatures import Signature, signature
from ._specs import dtype_named, identify, layout_attributes, replicated_spec
from ._templates import ShapeClass, shard_counts
from ._verify import verify_crossing, verify_op, verify_route

__all__ = [
    "BYPASSED",
    "Pinned",
    "Question",
    "Spec",
    "backward_on_stock",
    "decompose",
    "dtype_named",
    "identify",
    "is_patch",
    "layout_attributes",
    "local_shape",
    "memory",
    "move_label",
    "move_on_stock",
    "no_new_sizes",
    "plan_crossing",
    "plan_op",
    "raise_own_bugs",
    "read_sizes",
    "replicated_spec",
    "route",
    "shard_counts",
    "signature",
    "stock_context",
    "verify_crossing",
    "verify_op",
    "verify_route",
]


class _Memory:
    """What carries over between sizes. Each step is atomic, and a lost entry only costs a miss."""

    def __init__(self) -> None:
        self.entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self.limit = 0
        self.rank: int | None = None  # for a report after the process group is gone

    def put(self, key: Hashable, value: Any) -> None:
        self.entries[key] = value
        self.rank = dist.get_rank() if dist.is_initialized() else self.rank
        self.trim()

    def trim(self) -> None:
        with contextlib.suppress(KeyError):
            while len(self.entries) > self.limit:
                self.entries.popitem(last=False)


memory = _Memory()


def plan_op(question: Question, shape_class: ShapeClass | None, resized: Decision | None) -> tuple[Decision, bool]:
    """Decide a call that no template settles. Also say whether that needed no word from torch.

    `resized` is there if a template knows the results' shapes, but not whether its strategy is still the cheapest.
    """
    if not question.meshes:
        return Decision(refusal="some places in the lists hold no DTensor"), False
    if _stacks.is_long_stack(question):
        return _stacks.plan_long_stack(question, _remembered)
    known = resized.outputs[0] if resized and resized.outputs and question.signature.returns_one_new_tensor else None
    answer = ask_torch(question, known)
    if shape_class is not None and resized is None:
        memory.put(shape_class.key, _templates.learn(question, shape_class, answer))
    return answer.decision, False


def _remembered(question: Question) -> tuple[Decision, bool]:
    key = question.signature, *question.operands, *question.arguments[1:]
    if known := memory.entries.get(key):
        return known, True
    decision = ask_torch(question).decision
    if decision.lasting:
        memory.put(key, decision)
    return decision, False


def plan_crossing(name: str, arguments: tuple[Any, ...]) -> tuple[Crossing, bool]:
    """The crossing, and whether only its sizes are new."""
    with _torch.without_torch_function():
        crossing: Crossing | Failure = attempt(lambda: getattr(_crossings, name)(*arguments), _crossings.INVALID)
    if isinstance(crossing, Failure):
        return Crossing(refusal=crossing.reason, lasting=False), False
    source, target = crossing.move or (None, None)
    layouts = source and source.layout, target, crossing.output and crossing.output.layout
    key: Any = name, type(arguments[0].backward) if name == "backward" else None, layouts
    seen = key in memory.entries
    memory.put(key, None)
    return crossing, seen


def decompose(op_signature: Signature, arguments: list[Any]) -> tuple[Any, ...]:
    args, kwargs = python_arguments(op_signature.op, arguments)
    result = op_signature.op.decompose(*args, **kwargs)
    count = len(op_signature.returned)
    return () if count == 0 else (result,) if count == 1 else tuple(result)
