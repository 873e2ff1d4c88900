"""The frames of our functions that torch calls."""

import builtins
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SKIP_WITH_CALLEES = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
_call = lambda function, arguments: function(*arguments)  # noqa: E731 (it must lie on one line)


def hidden_from_dynamo(function: _Function) -> _Function:
    """An op may run eagerly in a compiled region. Dynamo passes over torch's frames there, but would compile ours."""
    set_code_exec_strategy(function.__code__, _SKIP_WITH_CALLEES)
    return function


def passed_over_by_dynamo(function: _Function) -> _Function:
    """For one that calls the user's code, which Dynamo must still see. It is still traced inside a compiled caller."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))
    return function


def frame_at(filename: str, number: int) -> Callable[..., Any]:
    """A function that calls another, from a frame that shows this line."""
    name = "backward of this line"
    names: dict[str, Any] = {"co_name": name} | ({"co_qualname": name} if sys.version_info >= (3, 11) else {})
    code = _call.__code__.replace(co_filename=filename, co_firstlineno=max(number or 0, 1), **names)
    return hidden_from_dynamo(types.FunctionType(code, {"__name__": name, "__builtins__": builtins}))


def is_called_by(name: str) -> bool:
    """Whether the function that asks was called directly by one of this name, or by Dynamo's sequel to one."""
    return name in sys._getframe(2).f_code.co_name
