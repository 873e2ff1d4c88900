"""What the rest of the binding shares."""

import functools
import types
from typing import Any

import torch
import torch._dynamo  # first: importing runtime_wrappers without it is circular

VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
C: Any = torch._C


def like(module: types.ModuleType, **replacements: Any) -> types.ModuleType:
    stand_in = types.ModuleType(module.__name__)
    vars(stand_in).update(replacements, __getattr__=functools.partial(getattr, module))
    return stand_in


def is_from(module: types.ModuleType, name: str, function: Any) -> bool:
    """Whether this is torch's own function, and not a patch that took its name."""
    return (
        isinstance(function, types.FunctionType)
        and function.__globals__ is vars(module)
        and function.__code__.co_name == name
    )


def closure_of(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}
