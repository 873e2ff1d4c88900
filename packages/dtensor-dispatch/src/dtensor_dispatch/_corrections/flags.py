"""Answers of yes or no that torch works out on each rank, and then reduces over other ranks than hold the tensors."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist

from .. import _torch
from .._engine import tally
from .._torch import REPLICATE, DTensor, DTensorSpec, Partial, decisions, rules
from . import agreement, kinds


def is_too_widely_compared(mesh: _torch.DeviceMesh) -> bool:
    """For `torch.equal`, torch asks the whole world, where other meshes may be comparing tensors of their own."""
    is_part = (world := decisions.world_with_peers()) is not None and mesh.size() < world.size()
    return is_part and not decisions.is_tracing() and agreement.is_on(kinds.Kind.FLAG, mesh)


def equal_on(mesh: _torch.DeviceMesh, own: bool | None) -> bool:
    """`own` is None on a rank outside the mesh. Unless it is a slice, such ranks call too, and need the answer."""
    kinds.note(kinds.Kind.FLAG, "torch.equal")
    if decisions.is_slice(mesh):
        return not _on_any_rank(torch.tensor(int(not own), device=mesh.device_type), mesh, range(mesh.ndim))
    differs = torch.zeros(dist.get_world_size(), dtype=torch.uint8, device=mesh.device_type)
    differs[dist.get_rank()] = own is False
    tally.count_collective("all_reduce", differs.nbytes)
    dist.all_reduce(differs)
    return not differs[list(decisions.members_of(mesh))].any()


def _unscale(stock: Callable[..., Any], op: _torch.Op, args: Any, kwargs: Any) -> Any:
    """`GradScaler` learns of an overflow only from the ranks over which its first gradient is sharded."""
    stock(op, args, kwargs)
    gradients, found, _ = args
    spread: dict[_torch.DeviceMesh, set[int]] = {}
    for gradient in gradients:
        if isinstance(gradient, DTensor):
            spread.setdefault(gradient.device_mesh, set()).update(_spread_along(gradient))
    asked = {rules.group_name(gradients[0].device_mesh, dim) for dim in _spread_along(gradients[0])}
    for mesh, dims in spread.items():
        if missed := [dim for dim in dims if rules.group_name(mesh, dim) not in asked]:
            kinds.note(kinds.Kind.FLAG, op)
            found.copy_(_on_any_rank(found, mesh, missed))
            asked.update(rules.group_name(mesh, dim) for dim in missed)


def _spread_along(tensor: DTensor) -> list[int]:
    return [dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate()]


def _on_any_rank(flag: torch.Tensor, mesh: _torch.DeviceMesh, mesh_dims: Collection[int]) -> Any:
    placements = tuple(Partial("max") if dim in mesh_dims else REPLICATE for dim in range(mesh.ndim))
    own = DTensorSpec(mesh, placements, _torch.TensorMeta(flag.shape, flag.stride(), flag.dtype))
    return decisions.moved_local(flag, own, decisions.placed(own, [REPLICATE] * mesh.ndim))


HANDLERS = {_torch.unscale_gradients: _unscale}
