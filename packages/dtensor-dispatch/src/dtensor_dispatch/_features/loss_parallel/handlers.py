"""Plans for the ops that `loss_parallel` takes over, made by listening to its handlers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ... import _torch
from ..._core import Spec
from ..._engine import specs, tally, verify
from ..._engine.listener import Listener
from ..._engine.ops.arguments import python_arguments
from ..._engine.records import Program, SpecFields
from ..._torch import rules


class HandlerPlan(NamedTuple):
    program: Program  # from the operands' local tensors to the results'
    outputs: tuple[Spec | None, ...]  # None for a plain tensor, and for an operand
    returned: tuple[int, ...]  # for each result, the argument that it is, or -1

    @property
    def output_fields(self) -> list[SpecFields | None]:
        return [None if spec is None else specs.fields_of(spec) for spec in self.outputs]


def listen(
    handler: Callable[..., Any], step: Any, op: _torch.Op, arguments: list[Any], prepared: Any, mesh: _torch.DeviceMesh
) -> tuple[tuple[Any, ...], HandlerPlan | None]:
    """Run the handler as torch would, or if there is one, a correction's `step`, which also takes `prepared`.

    Return the results, and a plan unless one might not hold for another call.
    """
    tensors = [value for value in (*arguments, *prepared) if isinstance(value, torch.Tensor)]
    listener = Listener(list(map(_local, tensors)), is_alone=True)
    with _torch.without_torch_function():
        with rules.innermost_mode(listener):
            answer = step(*arguments, *prepared) if step else handler(op, *python_arguments(op, arguments))
        results = answer if isinstance(answer, tuple) else (answer,)
        program = listener.program([_local(result) for result in results])
    returned = tuple(next((i for i, value in enumerate(arguments) if value is result), -1) for result in results)
    outputs: list[Spec | None] = []
    for result, argument in zip(results, returned, strict=True):
        is_new = isinstance(result, _torch.DTensor) and argument < 0
        spec = specs.identify(_torch.spec_of(result)) if is_new else None
        if isinstance(spec, str) or (is_new and result.device_mesh is not mesh):
            return results, None
        outputs.append(spec)
    return results, program and HandlerPlan(program, tuple(outputs), returned)


def verify_plan(op: _torch.Op, plan: HandlerPlan, heard: HandlerPlan | None) -> None:
    """The handler has just run in place of the plan. `heard` is None if its operands shared a tensor."""
    if heard is not None:
        verify.compare(f"{op} under loss_parallel", plan, heard)
    tally.verified += 1


def _local(tensor: Any) -> Any:
    return _torch.local_of(tensor) if isinstance(tensor, _torch.DTensor) else tensor
