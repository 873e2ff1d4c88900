"""Telling that a call at the boundary prepares the input of a layer, by the frame that makes it.

What such a hook wraps is seen by nobody before the hook redistributes it, and what it returns goes to the layer alone.
"""

import inspect
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from .._errors import FOLDER
from .._torch import merging

_IN_BETWEEN = FOLDER, merging.BOUNDARY_FILE
# By a hook's name: the package that it is in, and the names of its module and of that's arguments.
_INPUT_HOOKS = {
    "_prepare_input_fn": ("torch.distributed.tensor.parallel.", "mod", "inputs"),
    "transform_inputs_pre_forward": ("transformers.", "module", "args"),
}
_HOOKS_OF_A_STYLE = 2


class Layer(NamedTuple):
    module: nn.Module
    given: torch.Tensor  # its input, plain or not
    is_linear: bool  # so it only reads that, and nothing else gets to see it


def caller() -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_IN_BETWEEN):
        frame = frame.f_back
    return frame


def layer_of(frame: FrameType | None) -> Layer | None:
    if frame is None or (names := _INPUT_HOOKS.get(frame.f_code.co_name)) is None:
        return None
    package, module_name, arguments_name = names
    if not str(frame.f_globals.get("__name__")).startswith(package):
        return None
    module, arguments = map(frame.f_locals.get, (module_name, arguments_name))
    if not (isinstance(module, nn.Module) and arguments and isinstance(arguments[0], torch.Tensor)):
        return None
    has_own_forward = "forward" in vars(module) and package != "transformers."  # whose hook is such a forward
    is_linear = type(module).forward is nn.Linear.forward and not has_own_forward
    return Layer(module, arguments[0], is_linear and merging.forward_hook_count(module) <= _HOOKS_OF_A_STYLE)


def feeds_one_linear() -> bool:
    """Of the boundary call that is being made."""
    layer = layer_of(caller())
    return layer is not None and layer.is_linear
