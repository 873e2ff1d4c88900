"""Maxima and minima across ranks that keep a NaN. A collective compares floats, and so drops it for some ranks.

The values are sent as integers of the same order, among which a NaN is the one that wins.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

# No backend reduces integers of two bytes.
_INTEGERS = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.int32) | {torch.float64: torch.int64}


class Choice:
    # The corrections set this while NaNs are to be kept. It tells their report.
    on_use: Callable[[], None] | None = None


def may_lose_nan(reduce_op: str, dtype: torch.dtype) -> bool:
    return reduce_op.lower() in ("max", "min") and dtype in _INTEGERS


@dataclass(frozen=True)
class ToIntegers:
    reduce_op: str

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        limits = torch.iinfo(_INTEGERS[values.dtype])
        bits = values.to(torch.promote_types(values.dtype, torch.float32)).view(_INTEGERS[values.dtype])
        return _mirrored(bits).masked_fill_(values != values, limits.max if self.reduce_op == "max" else limits.min)


@dataclass(frozen=True)
class ToFloats:
    dtype: torch.dtype

    def __call__(self, integers: torch.Tensor) -> torch.Tensor:
        return _mirrored(integers).view(torch.promote_types(self.dtype, torch.float32)).to(self.dtype)


def _mirrored(bits: torch.Tensor) -> torch.Tensor:
    """The bits of negative floats are in the reverse of their order. This is its own inverse."""
    return (bits >> 8 * bits.itemsize - 1).bitwise_and_(torch.iinfo(bits.dtype).max).bitwise_xor_(bits)
