"""A route takes a local tensor to another layout. torch chooses the order of the changes."""

from typing import NamedTuple

import torch

from . import _scope, _specs, _torch
from ._core import Layout, Opaque, Partial, Spec, bridge, local_shape
from ._failures import Failure, attempt
from ._steps import Axis, Step, Steps, Unsupported


class Route(NamedTuple):
    local_shape: tuple[int, ...] = ()  # that the steps expect
    steps: tuple[Step, ...] = ()
    refusal: str | None = None
    lasting: bool = True  # whether it may be cached


def route(source: Spec, target: Layout, mesh: _torch.DeviceMesh) -> Route:
    def plan() -> Route:
        try:
            return _route(source, target, mesh)
        except Unsupported as reason:
            return Route(refusal=str(reason))

    found = attempt(plan, "torch's redistribution planner raises")
    return Route(refusal=found.reason, lasting=False) if isinstance(found, Failure) else found


def _route(source: Spec, target: Layout, mesh: _torch.DeviceMesh) -> Route:
    start, end = _ends(source, target, mesh)
    _torch.assert_no_mixed_partial_types(start.placements)
    _torch.assert_no_mixed_partial_types(end.placements)
    with _scope.planning():
        transforms = _torch.transforms(start, end)
    layout = source.layout
    if source.dtype in ("float16", "bfloat16") and Opaque in map(type, layout.placements + target.placements):
        raise Unsupported("versions of torch differ in how they reduce a half-precision norm")
    plain = [Partial() if isinstance(placement, Opaque) else placement for placement in layout.placements]
    geometry = Spec(Layout(layout.mesh, plain, layout.shard_order), source.shape, source.stride, source.dtype)
    shape = local_shape(geometry, mesh.get_coordinate() or ())
    steps = Steps(shape)
    for transform in transforms:
        # Several mesh dimensions may have been merged into one collective on a flattened mesh.
        used, dim = getattr(transform, "mesh", mesh), transform.mesh_dim
        if used.size(dim) > 1:
            axis = Axis(
                used.size(dim), (used.get_coordinate() or ())[dim], _torch.group_name(used, dim), mesh.device_type
            )
            before, after = map(bridge.placement_from_torch, transform.src_dst_placements)
            steps.change(before, after, axis, transform.logical_shape)
            if scale := getattr(transform, "avg_scale", None):
                steps.divide(scale)
    return Route(shape, tuple(steps.steps))


def move_on_stock(
    local: torch.Tensor, source: Spec, target: Layout, mesh: _torch.DeviceMesh, async_op: bool
) -> torch.Tensor:
    with torch.no_grad(), _scope.planning():
        return _torch.redistribution.redistribute_local_tensor(local, *_ends(source, target, mesh), async_op=async_op)


def move_label(source: Spec, target: Layout) -> tuple[str, str]:
    def label(layout: Layout) -> str:
        return " ".join(str(bridge.placement_to_torch(placement)) for placement in layout.placements)

    return label(source.layout), label(target)


def _ends(source: Spec, target: Layout, mesh: _torch.DeviceMesh) -> tuple[_torch.DTensorSpec, _torch.DTensorSpec]:
    end = Spec(target, source.shape, source.stride, source.dtype)
    return _specs.torch_spec(source, mesh), _specs.torch_spec(end, mesh)
