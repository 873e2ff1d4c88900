"""The Python functions of torch's that a replay goes past. While one of them is patched, the call is left to stock."""

import os
import types
from typing import Any

from torch.distributed.tensor.parallel import PrepareModuleInput, PrepareModuleOutput

from .. import _torch
from .._torch import DTensor, op_dispatch, redistribution, tensor_api

_AUTOGRAD_FUNCTIONS = (
    _torch.FromTorchTensor,
    _torch.ToTorchTensor,
    _torch.Redistribute,
    *(function for _, _, function in _torch.REDISTRIBUTE_BACKWARD_FUNCTIONS),
)
_TORCH_FOLDER = os.path.dirname(_torch.torch.__file__) + os.sep
_REDISTRIBUTE_LOCAL = "redistribute_local_tensor"

ours: list[Any] = []  # the functions that we put in place of torch's, which are no patches in this sense


def _whole(module: types.ModuleType, name: str, function: Any) -> list[tuple[object, str]]:
    return [(module, name), (function, "apply"), (function, "forward"), (function, "backward")]


_ALL_OF_FROM_LOCAL = [(DTensor, "from_local"), *_whole(*_torch.FROM_LOCAL_FUNCTION)]

# For each kind of replay, the owner and the name of each function.
BYPASSED: dict[str, list[tuple[object, str]]] = {
    "from_local": _whole(*_torch.FROM_LOCAL_FUNCTION),
    "to_local": _whole(*_torch.TO_LOCAL_FUNCTION),
    "redistribute": [*_whole(*_torch.REDISTRIBUTE_FUNCTION), (redistribution, _REDISTRIBUTE_LOCAL)],
    "full_tensor": [(DTensor, "redistribute")],
    "from_local backward": [
        (_torch.FromTorchTensor, "backward"),
        (tensor_api, _REDISTRIBUTE_LOCAL),
        (DTensor, "to_local"),
    ],
    "to_local backward": [
        (_torch.ToTorchTensor, "backward"),
        *(_ALL_OF_FROM_LOCAL if _torch.TO_LOCAL_BACKWARD_CALLS_FROM_LOCAL else ()),
    ],
    "redistribute backward": [
        (_torch.Redistribute, "backward"),
        (redistribution, _REDISTRIBUTE_LOCAL),
        *(place for nested in _torch.REDISTRIBUTE_BACKWARD_FUNCTIONS for place in _whole(*nested)),
    ],
    "an op that redistributes": [(op_dispatch, _REDISTRIBUTE_LOCAL)],
    "AsyncCollectiveTensor": [
        (_torch.AsyncCollectiveTensor, name) for name in ("__new__", "__torch_dispatch__", "trigger_wait")
    ],
    "loss_parallel": [
        *_torch.BEHIND_LOSS_HANDLERS,
        *_ALL_OF_FROM_LOCAL,
        (DTensor, "redistribute"),
        (redistribution, _REDISTRIBUTE_LOCAL),
    ],
    "a layer": [
        *((DTensor, name) for name in ("from_local", "redistribute", "to_local", "placements")),
        *((PrepareModuleInput, name) for name in _torch.PREPARE_INPUT_METHODS),
        *((PrepareModuleOutput, name) for name in _torch.PREPARE_OUTPUT_METHODS),
    ],
}


def function_in(attribute: Any) -> Any:
    if isinstance(attribute, property):
        return attribute.fget
    return attribute.__func__ if isinstance(attribute, staticmethod | classmethod) else attribute


def is_ours(attribute: Any) -> bool:
    return any(function_in(attribute) is function for function in ours)


def is_patch(name: str, attribute: Any) -> bool:
    """Whether an attribute of this name is neither torch's own nor ours."""
    if isinstance(attribute, type):
        return attribute not in _AUTOGRAD_FUNCTIONS or not attribute.__module__.startswith("torch.")
    function = function_in(attribute)
    if not isinstance(function, types.FunctionType):
        return not is_ours(attribute)
    # By its code, because a wrapper often takes the name and the module of what it wraps.
    return function.__code__.co_name != name or not function.__code__.co_filename.startswith(_TORCH_FOLDER)
