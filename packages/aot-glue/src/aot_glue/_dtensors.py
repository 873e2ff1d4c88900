"""DTensors into and out of a graph.

A generated function unwraps the inputs and rebuilds the outputs, and the order of the
values differs between versions. So we keep that function's code, and give a
copy of it cheaper things to call.
"""

import types
from collections.abc import Sequence
from typing import Any

import torch

from . import _torch
from ._input_checks import with_one_check
from ._torch import LOCAL_TENSOR, MESH_IS_A_VALUE, local_tensor_of, placements_and_order, spec_of
from ._unused_inputs import without_unread_inputs


def rebound(function: Any, **replacements: Any) -> Any:
    """A copy of a generated function in which DTensors are built on cached specs, and some globals differ."""
    names = dict(function.__globals__, **replacements)
    for name, value in function.__globals__.items():
        if name.startswith(_torch.SUBCLASS_TYPE_PREFIX) and value is _torch.DTensor:
            names[name] = _Builder()
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)


def which_are_dtensors(inputs: Sequence[Any]) -> list[bool]:
    """Empty if another tensor subclass is among them or inside one, for it may have attributes of the same names."""
    inner = [local_tensor_of(one) if type(one) is _torch.DTensor else one for one in inputs]
    if any(hasattr(type(one), "__tensor_flatten__") for one in inner):
        return []
    return [type(one) is _torch.DTensor for one in inputs]


def lean_forward(forward: Any, notes: list[str], is_dtensor: Sequence[bool] = ()) -> Any:
    """`forward` takes a list: it is a graph, or a generated function that handles subclasses around one.

    `is_dtensor` is for each input, if they are known to be the list.
    """
    stock, forward = forward, _torch.generated_forward(forward, notes)
    if forward is None:
        return stock
    if isinstance(forward, types.FunctionType) and forward.__code__.co_name == "inner_fn" and not forward.__closure__:
        graph = forward.__globals__.get("compiled_fn")
        if graph is not None:
            graph = _torch.bare_graph(graph, notes)
            if any(is_dtensor) and _torch.only_unwraps(forward):
                return _torch.unwrapping(*without_unread_inputs(graph), is_dtensor)
            return rebound(forward, compiled_fn=with_one_check(graph))
    return with_one_check(_torch.bare_graph(forward, notes))


def graph_inside(forward: Any) -> Any:
    """The graph, if `forward` comes from `lean_forward` and builds only DTensors around it. Otherwise `forward`."""
    if not isinstance(forward, types.FunctionType) or forward.__code__.co_name != "inner_fn":
        return forward
    kinds = [value for name, value in forward.__globals__.items() if name.startswith(_torch.SUBCLASS_TYPE_PREFIX)]
    only_dtensors = kinds and all(isinstance(kind, _Builder) for kind in kinds)
    return forward.__globals__.get("compiled_fn") if only_dtensors else forward


class _Builder:
    """Stands in for the DTensor class at one output."""

    def __init__(self) -> None:
        self._last: Any = None  # a spec, its attributes as they were made, and the size and strides given

    def __tensor_unflatten__(self, inner: dict[str, Any], context: Any, size: Any, stride: Any) -> Any:
        last = self._last
        if last is None or (MESH_IS_A_VALUE and last[1]["mesh"] is not inner["device_mesh"]):
            dtensor = _torch.DTensor.__tensor_unflatten__(inner, context, size, stride)
            self._last = spec_of(dtensor), dict(vars(spec_of(dtensor))), size, stride
            return dtensor
        spec, made, last_size, last_stride = last
        if (
            size != last_size
            or stride != last_stride
            # Earlier results share the spec, and someone may have changed it through them.
            or spec.tensor_meta is not made["tensor_meta"]
            or spec.placements is not made["placements"]
            or spec.shard_order is not made["shard_order"]
            or spec.mesh is not made["mesh"]
        ):
            meta = made["tensor_meta"]._replace(shape=size, stride=stride)
            made = {**made, "tensor_meta": meta, _torch.SPEC_HASH: None}
            spec = object.__new__(type(spec))
            vars(spec).update(made)
            self._last = spec, made, size, stride
        return _torch.new_dtensor(_torch.DTensor, inner[LOCAL_TENSOR], spec, requires_grad=context[-1])


def lean_tangents(stock: Any) -> Any:
    """Skip torch's coercion of a gradient that already has the type and strides that the graph expects."""

    def process(grad: Any, expected: Any, *context: Any) -> Any:
        if type(expected) is _torch.PlainTensorMeta:
            if type(grad) is torch.Tensor and _has_format(grad, expected.memory_format):
                return grad, [grad]
        elif type(grad) is _torch.DTensor and expected.original_subclass_type is _torch.DTensor:
            spec, local, expected_local = spec_of(grad), local_tensor_of(grad), expected.attrs[LOCAL_TENSOR]
            if (
                (spec.placements, spec.shard_order) == placements_and_order(expected.meta)
                and type(local) is torch.Tensor
                and type(expected_local) is _torch.PlainTensorMeta
                and _has_format(grad, expected.memory_format)
                and _has_format(local, expected_local.memory_format)
            ):
                return grad, [local, spec.mesh] if MESH_IS_A_VALUE else [local]
        return stock(grad, expected, *context)

    return process


def _has_format(tensor: torch.Tensor, expected: Any) -> bool:
    if expected.memory_format is not None:
        return tensor.is_contiguous(memory_format=expected.memory_format)
    return bool(tensor.stride() == expected.stride and tensor.shape == expected.size)
