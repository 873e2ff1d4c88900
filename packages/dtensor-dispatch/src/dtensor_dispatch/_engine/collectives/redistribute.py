"""The plan that takes a local tensor to another layout. torch chooses the order of the changes."""

import functools
from typing import Any

import torch

from ... import _torch
from ..._core import Layout, Opaque, Partial, Spec, bridge, local_shape
from ..._torch import rules
from ..failures import Failure, attempt
from ..listener import Listener
from ..records import Program, RedistributePlan, Redistribution
from ..scope import planning
from . import routes
from .steps import Axis, Steps


def plan(
    redistribution: Redistribution, mesh: _torch.DeviceMesh, afresh: bool = False
) -> tuple[RedistributePlan, bool]:
    """The plan, and whether torch was asked for the route. With `afresh`, it always is."""
    label = _label(redistribution.source.layout), _label(redistribution.target)

    def make() -> tuple[RedistributePlan, bool]:
        route, asked_torch = routes.find(redistribution, mesh, afresh)
        return RedistributePlan(label, *_steps(redistribution, mesh, route)), asked_torch

    found = attempt(make)
    if isinstance(found, Failure):
        return RedistributePlan(label, fallback_reason=found.reason, cacheable=found.cacheable), True
    return found


def run_on_stock(
    redistribution: Redistribution, mesh: _torch.DeviceMesh, local: torch.Tensor, async_op: bool
) -> torch.Tensor:
    with torch.no_grad(), planning():
        ends = routes.ends(redistribution, mesh)
        return _torch.redistribution.redistribute_local_tensor(local, *ends, async_op=async_op)


def listen_to_stock(
    redistribution: Redistribution, mesh: _torch.DeviceMesh, local: torch.Tensor, async_op: bool
) -> tuple[torch.Tensor, Program | None]:
    listener = Listener([local])
    with rules.innermost_mode(listener):
        result = run_on_stock(redistribution, mesh, local, async_op)
    return result, listener.program([result])


def _steps(
    redistribution: Redistribution, mesh: _torch.DeviceMesh, route: list[Any]
) -> tuple[tuple[int, ...], Program]:
    """The local shape that the steps start from, and the steps."""
    source, target = redistribution
    if len(route) > 1:
        route = rules.merge_transforms(route, *routes.ends(redistribution, mesh))
    if Opaque in map(type, source.layout.placements + target.placements):
        source = with_plain_partials(source)
    shape = local_shape(source, mesh.get_coordinate() or ())
    steps = Steps(shape, bridge.dtype_to_torch(source.dtype))
    for transform in route:
        # Several mesh dimensions may have been merged into one collective on a flattened mesh.
        used, dim = getattr(transform, "mesh", mesh), transform.mesh_dim
        if used.size(dim) > 1:
            axis = Axis(
                used.size(dim), (used.get_coordinate() or ())[dim], rules.group_name(used, dim), mesh.device_type
            )
            before, after = map(bridge.placement_from_torch, transform.src_dst_placements)
            steps.change(before, after, axis, transform.logical_shape)
            if scale := getattr(transform, "avg_scale", None):
                steps.divide(scale)
    return shape, steps.program()


def with_plain_partials(spec: Spec) -> Spec:
    """dtensor-core has no geometry for a norm or a mask, but it is that of any partial placement."""
    placements = [Partial() if isinstance(placement, Opaque) else placement for placement in spec.layout.placements]
    return Spec(Layout(spec.layout.mesh, placements, spec.layout.shard_order), spec.shape, spec.stride, spec.dtype)


@functools.lru_cache(maxsize=1024)
def _label(layout: Layout) -> str:
    return " ".join(str(bridge.placement_to_torch(placement)) for placement in layout.placements)
