"""One reduction for the gradients of all the *readers* of a tensor: the boundary calls that take it in the same way.

Each reader keeps its own node, so hooks see what they do on stock. In a backward, each but the last keeps its partial
gradient back, and the last sends their sum. Which readers take part is the engine's answer, and so does not depend on
what a rank has freed. A write gives the tensor another node, and with it other readers.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from .. import _torch
from .._torch import autograd, decisions, storages
from .._torch.frames import hidden_from_dynamo
from . import choice, gathers, layers

_SUM = _torch.Partial()


class Readers:
    """Its readers own it. Each is the `ctx` of one of torch's nodes, or the BoundaryCall of one of ours."""

    def __init__(self) -> None:
        self.members: weakref.WeakSet[Any] = weakref.WeakSet()
        self._waiting: dict[int, tuple[int, Any]] = {}  # by backward: how many are still to run, and the sum so far

    @hidden_from_dynamo
    def pass_on(self, reader: Any, grad: Any) -> Any:
        """The gradient that this reader's node is to send, or None."""
        gathers.drop()  # a checkpoint may have stopped running its region before the next redistribution
        backward = autograd.current_backward()
        if backward in self._waiting:
            others, kept = self._waiting.pop(backward)
        elif backward >= 0 and choice.is_on():
            others, kept = sum(one is not reader and _is_scheduled(one) for one in self.members), None
        else:
            return grad
        if not others:
            return _added(kept, grad)
        if _is_partial_sum(grad):
            choice.agree(grad.device_mesh)
            kept, grad = _own_wrapper(grad) if kept is None else _added(kept, grad), None
        self._waiting[backward] = others - 1, kept
        return grad


def join(reader: Any, source: Any, result: int, way_back: Hashable, mesh: _torch.DeviceMesh) -> None:
    """The tensor is that `result` of the node `source`. Readers with equal `way_back` have the same backward."""
    key = choice.OPTION, result, way_back, mesh
    known = source.metadata.get(key)
    if (readers := known and known()) is None:
        source.metadata[key] = weakref.ref(readers := Readers())
    readers.members.add(reader)
    reader.readers = readers


def way_back_of_wrapping(context: Any, shape: Sequence[int]) -> str:
    """From the `ctx` of `from_local`. It is empty if the gradient is to be sharded, which a partial one rarely is."""
    wanted = getattr(context, "grad_placements", None) or context.forward_input_placements
    is_reduced = any(placement.is_replicate() or placement.is_partial() for placement in wanted)
    return repr((*context.forward_input_placements, *wanted, *shape)) if is_reduced else ""


def join_wrapping(reader: Any, source: Any, result: int, way_back: str, mesh: _torch.DeviceMesh) -> None:
    join(reader, source, result, way_back, mesh)
    layer = layers.layer_of(layers.caller())
    reader.feeds_one_linear = layer is not None and layer.is_linear


def _is_scheduled(reader: Any) -> bool:
    return bool(reader.is_scheduled() if hasattr(reader, "is_scheduled") else autograd.will_run(reader))


def _is_partial_sum(grad: Any) -> bool:
    """A sum, since the terms of a maximum or a norm cannot be added."""
    partials = [one for one in grad.placements if one.is_partial()] if isinstance(grad, _torch.DTensor) else []
    return bool(partials) and partials.count(_SUM) == len(partials)


def _own_wrapper(grad: _torch.DTensor) -> _torch.DTensor:
    """Whoever else holds the gradient then shows as a holder of its local tensor."""
    return grad if grad.requires_grad else decisions.wrap(_torch.local_of(grad), _torch.spec_of(grad))


def _added(kept: Any, grad: Any) -> Any:
    """In place where nobody could tell, or the peak would be one gradient above stock's."""
    if kept is None or grad is None:
        return grad if kept is None else kept
    is_alike = isinstance(grad, _torch.DTensor) and _torch.spec_of(kept) == _torch.spec_of(grad)
    is_dense = type(_torch.local_of(kept)) is torch.Tensor and 0 not in _torch.local_of(kept).stride()
    if torch.is_grad_enabled() or not (is_alike and is_dense) or storages.shares_memory(kept):
        return kept + grad
    _torch.local_of(kept).add_(_torch.local_of(grad))
    return kept
