"""Answers of yes or no that torch works out on each rank, and then reduces over other ranks than hold the tensors."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from .. import _torch
from .._torch import REPLICATE, DTensor, DTensorSpec, Partial, decisions, rules
from . import kinds
from .decisions import Decision, Handled, Remedy


def review_equal(decision: Decision) -> Remedy:
    """torch asks the whole world, where each slice of a larger mesh compares tensors of its own."""
    if not decisions.is_slice(decision.mesh):
        return None
    return Handled(kinds.Kind.FLAG, functools.partial(_equal_on_mesh, decision.sharding, decision.mesh))


def _equal_on_mesh(sharding: Any, mesh: _torch.DeviceMesh, op: _torch.Op, args: Any, kwargs: Any) -> bool:
    kinds.note(kinds.Kind.FLAG, op)
    differs = not decisions.local_results(op, args, kwargs, sharding)
    return not _on_any_rank(torch.tensor(int(differs), device=mesh.device_type), mesh, range(mesh.ndim))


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
