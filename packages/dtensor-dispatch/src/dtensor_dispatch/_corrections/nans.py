"""Reducing a partial maximum or minimum on torch's own path, as `_engine/collectives/extremes.py` describes."""

from collections.abc import Callable
from typing import Any

import torch

from .._engine.collectives import extremes
from .._torch.frames import hidden_from_dynamo
from . import agreement, kinds


def note() -> None:
    kinds.note(kinds.Kind.LOST_NAN, "redistribute")


def keeping_nans(stock: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @hidden_from_dynamo
    def reduce(placement: Any, tensor: torch.Tensor, mesh: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        reduce_op = placement.reduce_op
        if not extremes.may_lose_nan(reduce_op, tensor.dtype) or not agreement.is_on(kinds.Kind.LOST_NAN, mesh):
            return stock(placement, tensor, mesh, *args, **kwargs)
        note()
        integers = extremes.ToIntegers(reduce_op.lower())(tensor)
        return extremes.ToFloats(tensor.dtype)(stock(placement, integers, mesh, *args, **kwargs))

    return reduce
