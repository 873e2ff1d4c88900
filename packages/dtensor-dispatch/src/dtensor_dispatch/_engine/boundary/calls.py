"""The calls at the boundary, forward and backward, each of which can make its own plan.

Where torch or dtensor-core rejects the arguments, `plan` lets that out. The call then goes to stock.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ... import _torch
from ..._core import Layout, Opaque, Partial, Placement, Replicate, Spec, StridedShard, bridge
from ..._reasons import Reason
from ..._torch import StockContext, rules
from .. import specs
from ..records import BoundaryBackward, BoundaryPlan, Redistribution

Placements = Sequence[Any]  # torch's


class FromLocalCall(NamedTuple):
    local: torch.Tensor
    mesh: _torch.DeviceMesh
    placements: Placements | None
    shape: tuple[int, ...] | None
    stride: tuple[int, ...] | None
    grad_placements: Placements | None

    def plan(self) -> BoundaryPlan:
        local, mesh, given, shape, stride, grad_placements = self
        if mesh.get_coordinate() is None:
            return BoundaryPlan(fallback_reason=Reason.OUTSIDE_MESH)
        if mesh.device_type != local.device.type and not local.is_meta:
            return BoundaryPlan(fallback_reason=Reason.OTHER_DEVICE)
        placements = _without_negative_dims([_torch.REPLICATE] * mesh.ndim if given is None else given, local.dim())
        if len(placements) > 1:
            _torch.assert_no_mixed_partial_types(placements)
        if not shape and not stride:
            shape, stride = rules.global_shape_and_stride(local, mesh, placements)
        if shape is None or stride is None:
            return BoundaryPlan(fallback_reason=Reason.INVALID)
        output = Spec(_layout(mesh, placements), shape, stride, bridge.dtype_from_torch(local.dtype))
        return BoundaryPlan(output, backward=_FromLocalBackward(placements, _optional_tuple(grad_placements)))


class ToLocalCall(NamedTuple):
    spec: Spec
    local: torch.Tensor
    grad_placements: Placements | None

    def plan(self) -> BoundaryPlan:
        backward = _ToLocalBackward(self.spec, self.local.stride(), _optional_tuple(self.grad_placements))
        return BoundaryPlan(backward=backward)


class RedistributeCall(NamedTuple):
    spec: Spec
    local_dtype: torch.dtype
    mesh: _torch.DeviceMesh
    placements: Placements | None
    async_op: bool
    forward_dtype: torch.dtype | None
    backward_dtype: torch.dtype | None

    def plan(self) -> BoundaryPlan:
        spec, dtype, mesh, placements, async_op, forward_dtype, backward_dtype = self
        if placements is None:
            return BoundaryPlan(fallback_reason=Reason.INVALID)
        target = _layout(mesh, _without_negative_dims(placements, len(spec.shape)))
        if target.mesh is not spec.layout.mesh:
            return BoundaryPlan(fallback_reason=Reason.OTHER_MESH)
        changes = list(zip(spec.layout.placements, target.placements, strict=True))
        if any(_is_partial(new) and new is not old for old, new in changes):
            return BoundaryPlan(fallback_reason=Reason.NEW_PARTIAL)
        cast = None if forward_dtype in (None, dtype) else forward_dtype
        current = _cast(spec, cast)
        transfer_dtype = dtype if _torch.REDISTRIBUTE_IGNORES_BACKWARD_DTYPE else backward_dtype or dtype
        backward = _RedistributeBackward(current, async_op, transfer_dtype, dtype)
        is_local = all(new is old or (_is_partial(old) and isinstance(new, Replicate)) for old, new in changes)
        plan = BoundaryPlan(current, cast, async_op=async_op, returns_locally=is_local, backward=backward)
        if target.placements == current.layout.placements:
            return plan._replace(keeps_spec=cast is None)
        output = Spec(target, current.shape, current.stride, current.dtype)
        return plan._replace(output=output, redistribution=Redistribution(current, target))


class BackwardCall(NamedTuple):
    backward: BoundaryBackward
    mesh: _torch.DeviceMesh
    grad: Spec | None  # if the gradient is a DTensor
    local: torch.Tensor  # the gradient's data

    def plan(self) -> BoundaryPlan:
        if self.grad is not None and self.grad.layout.mesh is not bridge.mesh_from_torch(self.mesh):
            return BoundaryPlan(fallback_reason=Reason.OTHER_MESH)
        return self.backward.plan(self.mesh, self.grad, self.local)


BoundaryCall = FromLocalCall | ToLocalCall | RedistributeCall | BackwardCall


@dataclass(frozen=True)
class _FromLocalBackward:
    placements: tuple[Any, ...]
    grad_placements: tuple[Any, ...] | None

    def plan(self, mesh: _torch.DeviceMesh, grad: Any, local: torch.Tensor) -> BoundaryPlan:
        target = _layout(mesh, _for_gradient(self.placements, self.grad_placements))
        stays = target.placements == grad.layout.placements
        return BoundaryPlan(redistribution=None if stays else Redistribution(grad, target))

    def stock_context(self, mesh: _torch.DeviceMesh) -> StockContext:
        return StockContext(
            _torch.FromTorchTensor,
            forward_input_placements=self.placements,
            forward_input_device_mesh=mesh,
            grad_placements=self.grad_placements,
        )


@dataclass(frozen=True)
class _ToLocalBackward:
    spec: Spec
    local_stride: tuple[int, ...]
    grad_placements: tuple[Any, ...] | None

    def plan(self, mesh: _torch.DeviceMesh, grad: Any, local: torch.Tensor) -> BoundaryPlan:
        spec = self.spec
        placements = specs.fields_of(spec)["placements"]
        wanted = _for_gradient(placements, self.grad_placements)
        keeps_strides = (
            _torch.TO_LOCAL_KEEPS_STRIDES
            and wanted == placements
            and _alike(local.shape, local.stride(), self.local_stride)
            and _alike(spec.shape, self.local_stride, spec.stride)
        )
        stride = spec.stride if keeps_strides else rules.global_shape_and_stride(local, mesh, placements)[1]
        if _torch.TO_LOCAL_BACKWARD_CALLS_FROM_LOCAL:
            return FromLocalCall(local, mesh, wanted, spec.shape, stride, None).plan()._replace(backward=None)
        layout = spec.layout if (wanted, stride) == (placements, spec.stride) else _layout(mesh, wanted)
        return BoundaryPlan(Spec(layout, spec.shape, stride, spec.dtype))

    def stock_context(self, mesh: _torch.DeviceMesh) -> StockContext:
        return StockContext(
            _torch.ToTorchTensor,
            dtensor_spec=specs.torch_spec(self.spec, mesh),
            local_tensor_stride=self.local_stride,
            grad_placements=self.grad_placements,
        )


@dataclass(frozen=True)
class _RedistributeBackward:
    source: Spec
    async_op: bool
    transfer_dtype: torch.dtype
    input_dtype: torch.dtype

    def plan(self, mesh: _torch.DeviceMesh, grad: Any, local: torch.Tensor) -> BoundaryPlan:
        before = None if self.transfer_dtype == local.dtype else self.transfer_dtype
        after = None if self.input_dtype == self.transfer_dtype else self.input_dtype
        current, source = _cast(grad, before), self.source.layout
        # A gradient that is not partial does not become so, which would only cost another reduction.
        placements = [
            Replicate() if _is_partial(wanted) and _is_reduced(has) else wanted
            for has, wanted in zip(current.layout.placements, source.placements, strict=True)
        ]
        target = _rebuilt(source, placements)
        output = Spec(target, grad.shape, grad.stride, bridge.dtype_from_torch(self.input_dtype))
        # Stock plans even for a gradient that stays as it is, and so may reject its strided shards.
        may_reject = target.strides_encode_order and not _torch.REDISTRIBUTE_KNOWS_STRIDED_SHARDS
        stays = target is current.layout and not may_reject
        return BoundaryPlan(output, before, None if stays else Redistribution(current, target), after)

    def stock_context(self, mesh: _torch.DeviceMesh) -> StockContext:
        return StockContext(
            _torch.Redistribute,
            current_spec=specs.torch_spec(self.source, mesh),
            async_op=self.async_op,
            **_torch.backward_dtypes(self.transfer_dtype, self.input_dtype),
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
    return _torch.without_partials(placements) if chosen is None else chosen


def _cast(spec: Spec, dtype: torch.dtype | None) -> Spec:
    if dtype is None:
        return spec
    return Spec(_rebuilt(spec.layout, spec.layout.placements), spec.shape, spec.stride, bridge.dtype_from_torch(dtype))


def _rebuilt(layout: Layout, placements: Sequence[Placement]) -> Layout:
    """As on stock, this forgets a shard order that is not the default."""
    encode_order = layout.strides_encode_order if _torch.REDISTRIBUTE_KNOWS_STRIDED_SHARDS else None
    return Layout(layout.mesh, placements, None, encode_order)


def _is_reduced(placement: Placement) -> bool:
    if isinstance(placement, StridedShard):
        return _torch.REDISTRIBUTE_KNOWS_STRIDED_SHARDS
    return not _is_partial(placement)


def _is_partial(placement: Placement) -> bool:
    return isinstance(placement, Partial | Opaque)  # the opaque ones that are planned for are a norm's and a mask's


def _alike(shape: Any, first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    contiguous: Any = _torch.check_contiguous_sizes_strides
    return first == second or bool(contiguous(shape, first) and contiguous(shape, second))


def _optional_tuple(placements: Placements | None) -> tuple[Any, ...] | None:
    return None if placements is None else tuple(placements)
