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
    variants: dict[str, Callable | type]  # for each, what leaves the fault out of an account, or what stock raises
    has_sample: Callable
    versions: tuple[str, ...]
    reason: str
    sample_count: int = 6  # to see that it is still there; fewer if the op is slow to plan


def _but_shape(tensor):
    """The account of a DTensor, without its shape and strides, nor its spec's."""
    placements, order, meta = tensor["spec"]
    return tensor | {"meta": tensor["meta"][2:], "spec": (placements, order, meta[2:])}


def _but_strides_of_spec(tensor):
    placements, order, (shape, _, dtype) = tensor["spec"]
    return tensor | {"spec": (placements, order, (shape, dtype))}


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
_NO_HASH = "stock raises, as its cache cannot hash a complex number"
_IN_PLACE, _FORWARD = {"in-place": _but_shape}, {"forward": _but_shape}
_QUANTILE = _FORWARD | {"out": NotImplementedError}  # it would have to resize an `out` of the old shape

_FAULTS = [
    Fault("squeeze", _IN_PLACE, _squeezes, _FROM_2_13, _STALE_SHAPE),
    Fault("squeeze.multiple", _IN_PLACE, _squeezes, _FROM_2_13, _STALE_SHAPE),
    Fault("t", _IN_PLACE, lambda s: s.input.dim() == 2, since("2.14"), _STALE_SHAPE),
    Fault(
        "matmul",
        _FORWARD | {"out": _but_shape},
        lambda s: _vector_by_matrix(s.input, s.args[0]),
        _FROM_2_13,
        _CALLS_SQUEEZE,
    ),
    Fault("__rmatmul__", _FORWARD, lambda s: _vector_by_matrix(s.args[0], s.input), _FROM_2_13, _CALLS_SQUEEZE),
    Fault("quantile", _QUANTILE, _one_quantile, _FROM_2_13, _CALLS_SQUEEZE),
    Fault("nanquantile", _QUANTILE | {"backward": RuntimeError}, _one_quantile, _FROM_2_13, _CALLS_SQUEEZE),
    Fault("linalg.solve", {"out": _but_strides_of_spec}, _empty_or_one_column, ("2.13",), _STALE_OUT),
    Fault("polar", {"backward": RuntimeError}, lambda s: True, since("2.12"), _NO_HASH, sample_count=1),
]
STOCK_FAULTS = {fault.op: fault for fault in _FAULTS if ".".join(torch.__version__.split(".")[:2]) in fault.versions}


def is_stock_fault(op, variant, sample, got, stock):
    """Whether these accounts of a call, from `harness.observe`, differ only as an entry says."""
    fault = STOCK_FAULTS.get(op)
    if fault is None or variant not in fault.variants or not fault.has_sample(sample) or isinstance(got[0], type):
        return False
    shows = fault.variants[variant]
    if isinstance(shows, type) or isinstance(stock[0], type):
        return stock[0] is shows

    def without_fault(results, inputs, *rest):
        inputs = [shows(inputs[0]), *inputs[1:]] if variant == "in-place" else inputs
        return list(map(shows, results)), inputs, rest

    return without_fault(*got) == without_fault(*stock)
