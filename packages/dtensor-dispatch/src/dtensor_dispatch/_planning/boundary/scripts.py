"""A script: the ops that stock's own redistribution came to, as a dispatch mode sees them.

The steps of a plan give what stock gives, but not always by the same ops. Selective checkpointing finds what it saved
by counting the calls of each op, so a mode must be shown the same ones by a hit, a miss and stock itself. A miss runs
stock and listens, and a hit repeats what it heard.
"""

from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ... import _torch
from ..records import Redistribution
from .redistribute import run_on_stock

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_TENSORS = (torch.Tensor, _torch.AsyncCollectiveTensor)


class _Line(NamedTuple):
    """It reads and makes numbered values. The first of those is the script's input."""

    call: Any
    arguments: tuple[Any, ...]  # None where values go
    keywords: dict[str, Any]
    uses: tuple[tuple[int, int | list[int]], ...]  # a position, and the value or values that go there
    returns_list: bool
    last_uses: tuple[int, ...] = ()


class Script(NamedTuple):
    lines: tuple[_Line, ...]
    result: int

    def run(self, local: torch.Tensor) -> Any:
        values: list[Any] = [local]
        for call, constants, keywords, uses, returns_list, last_uses in self.lines:
            arguments = list(constants)
            for position, used in uses:
                arguments[position] = values[used] if isinstance(used, int) else [values[one] for one in used]
            for number in last_uses:
                values[number] = None
            if returns_list:
                values += call(*arguments, **keywords)
            else:
                values.append(call(*arguments, **keywords))
        return values[self.result]


def record(
    redistribution: Redistribution, mesh: _torch.DeviceMesh, local: torch.Tensor, async_op: bool
) -> tuple[torch.Tensor, Script | None]:
    """Redistribute on stock. Return the result, and the script unless it might not hold for another call."""
    listener = _Listener(local)
    with _torch.innermost_mode(listener):
        result = run_on_stock(redistribution, mesh, local, async_op)
    return result, listener.script(result)


class _Listener(_torch.TorchDispatchMode):
    def __init__(self, local: torch.Tensor) -> None:
        super().__init__()
        self._lines: list[_Line] = []
        self._numbers: Any = WeakIdKeyDictionary()  # by tensor
        self._wrappers: Any = WeakIdKeyDictionary()  # the number of an async tensor, by the tensor inside it
        self._count, self._is_spoilt = 0, False
        self._add(local)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = kwargs or {}
        uses = {position: self._read(value) for position, value in enumerate(args) if not _is_constant(value)}
        result = op(*args, **keywords)
        returns_list = isinstance(result, list | tuple)
        results = result if returns_list else [result]
        # The other modes may answer as they like, and what stock does next may then hold only under those.
        self._is_spoilt |= not (
            all(map(_is_constant, keywords.values()))
            and all(type(one) in _TENSORS and (one not in self._numbers or _may_return_input(op)) for one in results)
            and (op is not _torch.wrap_async or isinstance(result, _torch.AsyncCollectiveTensor))
            and op is not torch.ops.aten.as_strided.default  # which would hold this input's offset
        )
        if not self._is_spoilt:
            constants = tuple(None if position in uses else value for position, value in enumerate(args))
            self._lines.append(_Line(_torch.native_call(op), constants, keywords, tuple(uses.items()), returns_list))
            for one in results:
                self._add(one)
        return result

    def script(self, result: torch.Tensor) -> Script | None:
        number = self._number_of(result)
        needed, lines = {number}, []
        for line in reversed(self._lines):
            used = {one for _, values in line.uses for one in (values if isinstance(values, list) else [values])}
            lines.append(line._replace(last_uses=tuple(used - needed)))
            needed |= used
        return None if self._is_spoilt else Script(tuple(reversed(lines)), number)

    def _add(self, tensor: torch.Tensor) -> None:
        self._numbers[tensor] = self._count
        if isinstance(tensor, _torch.AsyncCollectiveTensor):
            self._wrappers[tensor.elem] = self._count
        self._count += 1

    def _read(self, value: Any) -> int | list[int]:
        return list(map(self._number_of, value)) if isinstance(value, list | tuple) else self._number_of(value)

    def _number_of(self, value: Any) -> int:
        if isinstance(value, torch.Tensor) and value in self._wrappers:
            # Stock has looked inside an async tensor. One that a mode supplies may hold another tensor.
            self._lines.append(_Line(_inside, (None,), {}, ((0, self._wrappers.pop(value)),), False))
            self._add(value)
        number: int = self._numbers.get(value, -1) if isinstance(value, torch.Tensor) else -1
        self._is_spoilt |= number < 0
        return number


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, list | tuple) else type(value) in _CONSTANTS


def _may_return_input(op: _torch.Op) -> bool:
    """Under inference mode, a mode is also shown composite ops such as `contiguous`."""
    return op is _torch.wait_tensor or any(result.alias_info for result in _torch.schema_of(op).returns)


def _inside(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.elem if isinstance(tensor, _torch.AsyncCollectiveTensor) else tensor
