"""Plans for the boundary: from_local, to_local and redistribute, forward and backward.

Where torch or dtensor-core rejects the arguments, a planner lets that out. The call then goes to stock.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from . import _specs, _torch
from ._core import Layout, Opaque, Partial, Placement, Replicate, Spec, bridge

Placements = Sequence[Any]  # torch's
INVALID = "the arguments are not valid"


class Crossing(NamedTuple):
    output: Spec | None = None  # None if the result is a plain tensor
    cast_before: torch.dtype | None = None
    move: tuple[Spec, Layout] | None = None
    cast_after: torch.dtype | None = None
    keeps_spec: bool = False  # the result shares the input's DTensorSpec
    async_op: bool = False
    backward: "_FromLocal | _ToLocal | _Redistribute | None" = None
    refusal: str | None = None
    lasting: bool = True  # whether it may be cached


class StockContext:
    """What torch's own backward expects as `ctx`, for the calls that are left to it."""

    def __init__(self, function: Any, **saved: Any) -> None:
        self._forward_cls = function
        vars(self).update(saved)


def from_local(
    local: torch.Tensor,
    mesh: _torch.DeviceMesh,
    placements: Placements | None,
    shape: tuple[int, ...] | None,
    stride: tuple[int, ...] | None,
    grad_placements: Placements | None,
) -> Crossing:
    if mesh.get_coordinate() is None:
        return Crossing(refusal="this rank is not in the mesh")
    if mesh.device_type != local.device.type and not local.is_meta:
        return Crossing(refusal="the tensor is not on the mesh's device")
    placements = _without_negative_dims(
        [_torch.REPLICATE] * mesh.ndim if placements is None else placements, local.dim()
    )
    if len(placements) > 1:
        _torch.assert_no_mixed_partial_types(placements)
    if not shape and not stride:
        shape, stride = _torch.global_shape_and_stride(local, mesh, placements)
    if shape is None or stride is None:
        return Crossing(refusal=INVALID)
    output = Spec(_layout(mesh, placements), shape, stride, bridge.dtype_from_torch(local.dtype))
    return Crossing(output, backward=_FromLocal(placements, _optional_tuple(grad_placements)))


def to_local(spec: Spec, local: torch.Tensor, grad_placements: Placements | None) -> Crossing:
    return Crossing(backward=_ToLocal(spec, local.stride(), _optional_tuple(grad_placements)))


def redistribute(
    spec: Spec,
    dtype: torch.dtype,
    mesh: _torch.DeviceMesh,
    placements: Placements | None,
    async_op: bool,
    forward_dtype: torch.dtype | None,
    backward_dtype: torch.dtype | None,
) -> Crossing:
    if placements is None:
        return Crossing(refusal=INVALID)
    target = _layout(mesh, _without_negative_dims(placements, len(spec.shape)))
    if target.mesh is not spec.layout.mesh:
        return Crossing(refusal="the tensor lies on another mesh")
    if any(
        _is_partial(new) and new is not old for old, new in zip(spec.layout.placements, target.placements, strict=True)
    ):
        return Crossing(refusal="a placement would become Partial")
    cast = None if forward_dtype in (None, dtype) else forward_dtype
    current = _cast(spec, cast)
    backward = _Redistribute(current, async_op, backward_dtype or dtype, dtype)
    if target.placements == current.layout.placements:
        return Crossing(current, cast, keeps_spec=cast is None, async_op=async_op, backward=backward)
    output = Spec(target, current.shape, current.stride, current.dtype)
    return Crossing(output, cast, (current, target), async_op=async_op, backward=backward)


def backward(forward: Crossing, mesh: _torch.DeviceMesh, grad: Spec | None, local: torch.Tensor) -> Crossing:
    """`grad` is the spec of the gradient, if that is a DTensor, and `local` is its data."""
    assert forward.backward is not None
    if grad is not None and grad.layout.mesh is not bridge.mesh_from_torch(mesh):
        return Crossing(refusal="the gradient lies on another mesh")
    return forward.backward.plan(mesh, grad, local)


def stock_context(forward: Crossing, mesh: _torch.DeviceMesh) -> StockContext:
    assert forward.backward is not None
    return forward.backward.context(mesh)


def backward_on_stock(forward: Crossing, mesh: _torch.DeviceMesh, grad: torch.Tensor) -> Any:
    context = stock_context(forward, mesh)
    return context._forward_cls.backward(context, grad)[0]


@dataclass(frozen=True)
class _FromLocal:
    placements: tuple[Any, ...]
    grad_placements: tuple[Any, ...] | None

    def plan(self, mesh: _torch.DeviceMesh, grad: Any, local: torch.Tensor) -> Crossing:
        target = _layout(mesh, _for_gradient(self.placements, self.grad_placements))
        return Crossing(move=None if target.placements == grad.layout.placements else (grad, target))

    def context(self, mesh: _torch.DeviceMesh) -> StockContext:
        return StockContext(
            _torch.FromTorchTensor,
            forward_input_placements=self.placements,
            forward_input_device_mesh=mesh,
            grad_placements=self.grad_placements,
        )


@dataclass(frozen=True)
class _ToLocal:
    spec: Spec
    local_stride: tuple[int, ...]
    grad_placements: tuple[Any, ...] | None

    def plan(self, mesh: _torch.DeviceMesh, grad: Any, local: torch.Tensor) -> Crossing:
        spec = self.spec
        placements = _specs.spec_attributes(spec)["placements"]
        wanted = _for_gradient(placements, self.grad_placements)
        keeps_strides = (
            _torch.TO_LOCAL_KEEPS_STRIDES
            and wanted == placements
            and _alike(local.shape, local.stride(), self.local_stride)
            and _alike(spec.shape, self.local_stride, spec.stride)
        )
        stride = spec.stride if keeps_strides else _torch.global_shape_and_stride(local, mesh, placements)[1]
        return from_local(local, mesh, wanted, spec.shape, stride, None)._replace(backward=None)

    def context(self, mesh: _torch.DeviceMesh) -> StockContext:
        return StockContext(
            _torch.ToTorchTensor,
            dtensor_spec=_specs.torch_spec(self.spec, mesh),
            local_tensor_stride=self.local_stride,
            grad_placements=self.grad_placements,
        )


@dataclass(frozen=True)
class _Redistribute:
    source: Spec
    async_op: bool
    transfer_dtype: torch.dtype
    input_dtype: torch.dtype

    def plan(self, mesh: _torch.DeviceMesh, grad: Any, local: torch.Tensor) -> Crossing:
        before = None if self.transfer_dtype == local.dtype else self.transfer_dtype
        after = None if self.input_dtype == self.transfer_dtype else self.input_dtype
        current, source = _cast(grad, before), self.source.layout
        # A whole gradient stays whole: cutting it into terms would only cost another reduction.
        placements = [
            Replicate() if _is_partial(wanted) and not _is_partial(has) else wanted
            for has, wanted in zip(current.layout.placements, source.placements, strict=True)
        ]
        target = Layout(source.mesh, placements, None, source.strides_encode_order)
        output = Spec(target, grad.shape, grad.stride, bridge.dtype_from_torch(self.input_dtype))
        return Crossing(output, before, None if target is current.layout else (current, target), after)

    def context(self, mesh: _torch.DeviceMesh) -> StockContext:
        return StockContext(
            _torch.Redistribute,
            current_spec=_specs.torch_spec(self.source, mesh),
            async_op=self.async_op,
            bwd_op_dtype=self.transfer_dtype,
            bwd_out_dtype=self.input_dtype,
        )


def _layout(mesh: _torch.DeviceMesh, placements: Placements) -> Layout:
    return Layout(bridge.mesh_from_torch(mesh), map(bridge.placement_from_torch, placements))


def _without_negative_dims(placements: Placements, ndim: int) -> tuple[Any, ...]:
    def positive(placement: Any) -> Any:
        if type(placement) is _torch.Shard and placement.dim < 0:
            return _torch.Shard(placement.dim + ndim)
        if type(placement) is _torch.StridedShard and placement.dim < 0:
            return _torch.StridedShard(placement.dim + ndim, split_factor=placement.split_factor)
        return placement

    return tuple(map(positive, placements))


def _for_gradient(placements: Placements, chosen: tuple[Any, ...] | None) -> tuple[Any, ...]:
    return tuple(_torch.REPLICATE if p.is_partial() else p for p in placements) if chosen is None else chosen


def _cast(spec: Spec, dtype: torch.dtype | None) -> Spec:
    if dtype is None:
        return spec
    # As on stock, a cast forgets a shard order that is not the default.
    layout = Layout(spec.layout.mesh, spec.layout.placements, None, spec.layout.strides_encode_order)
    return Spec(layout, spec.shape, spec.stride, bridge.dtype_from_torch(dtype))


def _is_partial(placement: Placement) -> bool:
    return isinstance(placement, Partial | Opaque)  # the only opaque placement that is planned for is a norm's


def _alike(shape: Any, first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    contiguous: Any = _torch.check_contiguous_sizes_strides
    return first == second or bool(contiguous(shape, first) and contiguous(shape, second))


def _optional_tuple(placements: Placements | None) -> tuple[Any, ...] | None:
    return None if placements is None else tuple(placements)
