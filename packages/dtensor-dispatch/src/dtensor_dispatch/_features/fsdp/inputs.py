"""What FSDP2 does to a module's arguments. Removable once torch's walks over them have a short way for flat ones."""

import functools
from typing import Any

import torch
from torch import Tensor

from . import names as fsdp

_ATOMS = frozenset({type(None), bool, int, float, str})


def cast(state: Any, args: Any, kwargs: Any) -> Any:
    policy = fsdp.policy_of(state)
    dtype = policy.param_dtype
    if not dtype or not policy.cast_forward_inputs:
        return args, kwargs
    return _cast(dtype, args), _cast(dtype, kwargs)


def _cast(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() and value.dtype != dtype else value
    kind = type(value)
    if kind is tuple:
        return tuple([_cast(dtype, item) for item in value])
    if kind is dict:
        return {key: _cast(dtype, item) for key, item in value.items()}
    return value if kind in _ATOMS else fsdp.apply_to_tensors(functools.partial(_cast, dtype), value)


def hook(group: Any, args: Any, kwargs: Any) -> Any:
    """Pass the arguments that need a gradient through FSDP2's node, if none of them is inside another."""
    if not torch.is_grad_enabled():
        return args, kwargs
    if type(args) is not tuple or type(kwargs) is not dict:
        return NotImplemented
    values, places = [*args, *kwargs.values()], []
    for place, value in enumerate(values):
        if isinstance(value, Tensor):
            if value.requires_grad:
                places.append(place)
        elif type(value) not in _ATOMS and fsdp.holds_gradients(value):
            return NotImplemented
    if not places:
        return args, kwargs
    hooked = fsdp.apply_post_backward(group, *[fsdp.unwrap_if_dead(values[place]) for place in places])
    for place, value in zip(places, hooked, strict=True):
        values[place] = value
    count = len(args)
    return tuple(values[:count]), dict(zip(kwargs, values[count:], strict=True)) if places[-1] >= count else kwargs
