"""Switching grad mode off and on costs as much as a small kernel, and a graph of only kernels cannot tell."""

import types
from typing import Any

import torch

# What Inductor's function may mention besides dtypes and its own kernels. None of it reaches the dispatcher.
_BLIND = frozenset(
    ("clear", "torch", "assert_size_stride", "assert_size_stride_grouped", "empty_strided_cpu", "reinterpret_tensor")
)
_KERNEL_PREFIX = "cpp_fused"


def ignores_grad_mode(call: Any) -> bool:
    """Whether `call` is Inductor's function, and does the same in either grad mode. False when in doubt."""
    function = getattr(call, "__func__", call)
    if not isinstance(function, types.FunctionType) or function.__name__ != "call" or function.__closure__:
        return False
    code = function.__code__
    return (
        "empty_strided_cpu" in function.__globals__
        and not any(isinstance(constant, types.CodeType) for constant in code.co_consts)
        and all(
            name in _BLIND or name.startswith(_KERNEL_PREFIX) or isinstance(vars(torch).get(name), torch.dtype)
            for name in code.co_names
        )
    )
