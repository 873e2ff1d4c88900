"""The plan that takes a local tensor to another layout. torch chooses the order of the changes."""

import functools

import torch

from ... import _torch
from ..._core import Layout, Opaque, Partial, Spec, bridge, local_shape
from .. import specs
from ..failures import Failure, attempt
from ..records import RedistributePlan, Redistribution, Step
from ..scope import planning
from .steps import Axis, Steps


def plan(redistribution: Redistribution, mesh: _torch.DeviceMesh) -> RedistributePlan:
    label = _label(redistribution.source.layout), _label(redistribution.target)
    found = attempt(lambda: _steps(redistribution, mesh), "torch's redistribution planner raises")
    if isinstance(found, Failure):
        return RedistributePlan(label, fallback_reason=found.reason, cacheable=found.cacheable)
    return RedistributePlan(label, *found)


def run_on_stock(
    redistribution: Redistribution, mesh: _torch.DeviceMesh, local: torch.Tensor, async_op: bool
) -> torch.Tensor:
    with torch.no_grad(), planning():
        return _torch.redistribution.redistribute_local_tensor(local, *_ends(redistribution, mesh), async_op=async_op)


def _steps(redistribution: Redistribution, mesh: _torch.DeviceMesh) -> tuple[tuple[int, ...], tuple[Step, ...]]:
    """The local shape that the steps start from, and the steps."""
    (source, target), (start, end) = redistribution, _ends(redistribution, mesh)
    _torch.assert_no_mixed_partial_types(start.placements)
    _torch.assert_no_mixed_partial_types(end.placements)
    with planning():
        transforms = _torch.transforms(start, end)
    if Opaque in map(type, source.layout.placements + target.placements):
        source = _with_norms_as_sums(source)
    shape = local_shape(source, mesh.get_coordinate() or ())
    steps = Steps(shape, bridge.dtype_to_torch(source.dtype))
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
    return shape, tuple(steps.steps)


def _with_norms_as_sums(spec: Spec) -> Spec:
    """dtensor-core has no geometry for a partial norm, but it is that of any partial placement."""
    placements = [Partial() if isinstance(placement, Opaque) else placement for placement in spec.layout.placements]
    return Spec(Layout(spec.layout.mesh, placements, spec.layout.shard_order), spec.shape, spec.stride, spec.dtype)


@functools.lru_cache(maxsize=1024)
def _label(layout: Layout) -> str:
    return " ".join(str(bridge.placement_to_torch(placement)) for placement in layout.placements)


def _ends(redistribution: Redistribution, mesh: _torch.DeviceMesh) -> tuple[_torch.DTensorSpec, _torch.DTensorSpec]:
    source, target = redistribution
    end = Spec(target, source.shape, source.stride, source.dtype)
    return specs.torch_spec(source, mesh), specs.torch_spec(end, mesh)
