"""Where we differ from stock because stock is wrong. A test fails if an entry is no longer needed."""

from collections.abc import Callable
from typing import NamedTuple

import torch

ALL = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")


def since(version):
    return ALL[ALL.index(version) :]


def before(version):
    return ALL[: ALL.index(version)]


class Fault(NamedTuple):
    op: str
    variants: tuple[str, ...]
    has_sample: Callable
    versions: tuple[str, ...]
    reason: str


def _squeezes(sample):
    return sample.input.squeeze(*sample.args).shape != sample.input.shape


def _vector_by_matrix(left, right):
    return (left.dim(), right.dim()) == (1, 2)


def _one_quantile(sample):
    return isinstance(sample.args[0], float)


def _empty_or_one_column(sample):
    """torch infers other strides for such a result than `zeros_like` gives its `out`."""
    return sample.args[0].numel() == 0 or sample.args[0].shape[-1] == 1


_FROM_2_13 = since("2.13")
_STALE_SHAPE = "an in-place view leaves the old shape in stock's DTensor, if the placements stay the same"
_CALLS_SQUEEZE = f"it calls squeeze_, and {_STALE_SHAPE}"
_STALE_OUT = 'stock leaves the old spec in `out`, as the name of the overload has no "out"'

_FAULTS = [
    Fault("squeeze", ("in-place",), _squeezes, _FROM_2_13, _STALE_SHAPE),
    Fault("squeeze.multiple", ("in-place",), _squeezes, _FROM_2_13, _STALE_SHAPE),
    Fault("t", ("in-place",), lambda s: s.input.dim() == 2, since("2.14"), _STALE_SHAPE),
    Fault("matmul", ("forward", "out"), lambda s: _vector_by_matrix(s.input, s.args[0]), _FROM_2_13, _CALLS_SQUEEZE),
    Fault("__rmatmul__", ("forward",), lambda s: _vector_by_matrix(s.args[0], s.input), _FROM_2_13, _CALLS_SQUEEZE),
    Fault("quantile", ("forward", "out"), _one_quantile, _FROM_2_13, _CALLS_SQUEEZE),
    Fault("nanquantile", ("forward", "backward", "out"), _one_quantile, _FROM_2_13, _CALLS_SQUEEZE),
    Fault("linalg.solve", ("out",), _empty_or_one_column, ("2.13",), _STALE_OUT),
    Fault(
        "polar", ("backward",), lambda s: True, since("2.12"), "stock raises, as its cache cannot hash a complex number"
    ),
]
STOCK_FAULTS = {fault.op: fault for fault in _FAULTS if ".".join(torch.__version__.split(".")[:2]) in fault.versions}


def is_stock_fault(op, variant, sample):
    fault = STOCK_FAULTS.get(op)
    return fault is not None and variant in fault.variants and fault.has_sample(sample)
