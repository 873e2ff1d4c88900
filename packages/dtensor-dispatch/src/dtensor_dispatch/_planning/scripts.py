"""A script: the ops on local tensors that some Python of torch's came to, as a dispatch mode sees them.

A miss runs that Python and listens, and a hit repeats what it heard. Scripts stand for the handlers of
`loss_parallel`, and for a redistribution under a mode. The steps of a plan would give the same result, but not always
by the same ops, and selective checkpointing finds what it saved by counting the calls of each op.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _torch
from .._torch import rules

aten: Any = torch.ops.aten

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_TENSORS = (torch.Tensor, _torch.AsyncCollectiveTensor)


class Line(NamedTuple):
    """It reads and makes numbered values. The first of those are the script's inputs."""

    op: _torch.Op | None  # None takes the tensor out of an async tensor, without waiting
    arguments: tuple[Any, ...]  # all of the schema's, with None where values go
    uses: tuple[tuple[int, int | tuple[int, ...]], ...]  # a position, and the value or values that go there
    last_uses: tuple[int, ...] = ()


class Script(NamedTuple):
    lines: tuple[Line, ...]
    results: tuple[int, ...]


class Listener(_torch.TorchDispatchMode):
    """Push it with `rules.innermost_mode`. `is_alone` says that no other mode is active."""

    def __init__(self, inputs: Sequence[torch.Tensor], is_alone: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_alone = is_alone
        self._lines: list[Line] = []
        self._numbers: Any = WeakIdKeyDictionary()  # by tensor
        self._wrappers: Any = WeakIdKeyDictionary()  # the number of an async tensor, by the tensor inside it
        self._count = 0
        # One tensor in two places would make the script use either for both.
        self._is_spoilt = len(set(map(id, inputs))) < len(inputs)
        for tensor in inputs:
            self._add(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _torch.DTensor in types:
            return NotImplemented  # its local ops come back here
        keywords = kwargs or {}
        if rules.is_inferring_shapes():
            return op(*args, **keywords)
        line = self._line_for(op, args, keywords)
        result = op(*args, **keywords)
        results = result if isinstance(result, list | tuple) else [result]
        # The other modes may answer as they like, and what stock does next may then hold only under those.
        self._is_spoilt |= not (
            all(type(one) in _TENSORS and (one not in self._numbers or _may_return_input(op)) for one in results)
            and (op is not _torch.wrap_async or isinstance(result, _torch.AsyncCollectiveTensor))
            and op is not aten.as_strided.default  # which would hold this input's offset
        )
        if not self._is_spoilt:
            self._lines.append(line)
            for one in results:
                self._add(one)
        return result

    def script(self, results: Sequence[torch.Tensor]) -> Script | None:
        """None if what was heard might not hold for another call."""
        numbers = tuple(map(self._number_of, results))
        needed, lines = set(numbers), []
        for line in reversed(self._lines):
            used = {one for _, values in line.uses for one in (values if isinstance(values, tuple) else [values])}
            lines.append(line._replace(last_uses=tuple(sorted(used - needed))))
            needed |= used
        return None if self._is_spoilt else Script(tuple(reversed(lines)), numbers)

    def _line_for(self, op: Any, args: Any, keywords: dict[str, Any]) -> Line:
        if self._is_alone and op is aten.lift_fresh.default and args[0].dim() == 0 and args[0].is_cpu:
            # Python has made a tensor of a number, as it does for `x[mask] = 0`. Another mode would see us read it.
            return Line(aten.scalar_tensor.default, (args[0].item(), args[0].dtype, None, args[0].device, None), ())
        rest = _torch.schema_of(op).arguments[len(args) :]
        given = [*args, *(keywords.get(parameter.name, parameter.default_value) for parameter in rest)]
        uses = {position: self._read(value) for position, value in enumerate(given) if not _is_constant(value)}
        constants = tuple(None if position in uses else value for position, value in enumerate(given))
        return Line(op, constants, tuple(uses.items()))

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
            self._lines.append(Line(None, (None,), ((0, self._wrappers.pop(value)),)))
            self._add(value)
        number: int = self._numbers.get(value, -1) if isinstance(value, torch.Tensor) else -1
        self._is_spoilt |= number < 0
        return number


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, list | tuple) else type(value) in _CONSTANTS


def _may_return_input(op: _torch.Op) -> bool:
    """Below autograd, a mode is also shown composite ops such as `contiguous`."""
    return op is _torch.wait_tensor or any(result.alias_info for result in _torch.schema_of(op).returns)
