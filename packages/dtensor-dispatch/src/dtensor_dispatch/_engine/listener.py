"""Making a program from the ops on local tensors that some Python of torch's comes to, as a dispatch mode sees them.

A miss runs that Python and listens, and a hit repeats what it heard. That is how a redistribution is replayed under a
mode. Its usual steps would give the same result, but not always by the same ops, and selective checkpointing finds what
it saved by counting the calls of each op.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _torch
from .._torch import rules, storages
from .records import Instruction, Program

aten: Any = torch.ops.aten

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_TENSORS = (torch.Tensor, _torch.AsyncCollectiveTensor)


class Listener(_torch.TorchDispatchMode):
    """Push it with `rules.innermost_mode`. `is_alone` says that no other mode is active."""

    def __init__(self, inputs: Sequence[torch.Tensor], is_alone: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_alone = is_alone
        self._kinds = {*_TENSORS, *(type(storages.without_async(tensor)) for tensor in inputs)}
        self._instructions: list[Instruction] = []
        self._numbers: Any = WeakIdKeyDictionary()  # by tensor
        self._wrappers: Any = WeakIdKeyDictionary()  # the number of an async tensor, by the tensor inside it
        self._count, self._input_count = 0, len(inputs)
        # One tensor in two places would make the program use either for both.
        self._is_unrepeatable = len(set(map(id, inputs))) < len(inputs)
        for tensor in inputs:
            self._add(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _torch.DTensor in types:
            return NotImplemented  # its local ops come back here
        keywords = kwargs or {}
        if rules.is_inferring_shapes():
            return op(*args, **keywords)
        instruction = self._instruction_for(op, args, keywords)
        result = op(*args, **keywords)
        if self._is_alone and op is aten.to.dtype and result is args[0] and instruction.arguments[-1] is None:
            return result  # it has that dtype already, and the key says so
        results = result if isinstance(result, list | tuple) else [result]
        # The other modes may answer as they like, and what stock does next may then hold only under those.
        self._is_unrepeatable |= not (
            all(type(one) in self._kinds and (one not in self._numbers or _may_return_input(op)) for one in results)
            and (op is not _torch.wrap_async or type(result) is not torch.Tensor)
            and op is not aten.as_strided.default  # which would hold this input's offset
        )
        if not self._is_unrepeatable:
            self._instructions.append(instruction._replace(result_count=len(results)))
            for one in results:
                self._add(one)
        return result

    def program(self, results: Sequence[torch.Tensor]) -> Program | None:
        """None if what was heard might not hold for another call."""
        numbers = tuple(map(self._number_of, results))
        self._is_unrepeatable |= self._is_alone and _torch.AsyncCollectiveTensor in map(type, results)
        return None if self._is_unrepeatable else Program(self._input_count, tuple(self._instructions), numbers)

    def _instruction_for(self, op: Any, args: Any, keywords: dict[str, Any]) -> Instruction:
        if self._is_alone and op is aten.lift_fresh.default and args[0].dim() == 0 and args[0].is_cpu:
            # Python has made a tensor of a number, as it does for `x[mask] = 0`. Another mode would see us read it.
            arguments = args[0].item(), args[0].dtype, None, args[0].device, None
            return Instruction(aten.scalar_tensor.default, arguments, ())
        if self._is_alone and op is _torch.wrap_async:  # only the next op would see the wrapper, and wait
            op = _torch.wait_tensor
        given = _torch.arguments_of(op, args, keywords).values()
        uses = {position: self._read(value) for position, value in enumerate(given) if not _is_constant(value)}
        constants = tuple(None if position in uses else value for position, value in enumerate(given))
        return Instruction(op, constants, tuple(uses.items()))

    def _add(self, tensor: torch.Tensor) -> None:
        self._numbers[tensor] = self._count
        if isinstance(tensor, _torch.AsyncCollectiveTensor):
            self._wrappers[tensor.elem] = self._count
        self._count += 1

    def _read(self, value: Any) -> int | tuple[int, ...]:
        return tuple(map(self._number_of, value)) if isinstance(value, list | tuple) else self._number_of(value)

    def _number_of(self, value: Any) -> int:
        if isinstance(value, torch.Tensor) and value in self._wrappers:
            # Stock has looked inside an async tensor. One that a mode supplies may hold another tensor.
            self._instructions.append(Instruction(storages.without_async, (None,), ((0, self._wrappers.pop(value)),)))
            self._add(value)
        number: int = self._numbers.get(value, -1) if isinstance(value, torch.Tensor) else -1
        self._is_unrepeatable |= number < 0
        return number


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, list | tuple) else type(value) in _CONSTANTS


def _may_return_input(op: _torch.Op) -> bool:
    """Below autograd, a mode is also shown composite ops such as `contiguous`."""
    return op is _torch.wait_tensor or any(result.alias_info for result in _torch.schema_of(op).returns)
