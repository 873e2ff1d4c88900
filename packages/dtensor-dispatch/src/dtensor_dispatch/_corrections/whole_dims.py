"""Ops that torch runs on each shard alone, although they work across the dimension that is sharded."""

import re
from typing import Any

import torch

from .. import _torch
from .._torch import DTensorSpec, decisions
from . import kinds
from .decisions import Decision, Handled, Remedy, Replicated, Restated
from .shares import replicated
from .sizes import holds, sharded_dim
from .views import write_back_one
from .writes import store

# Their rules compare `dim` with the sharded dimension as it is given.
_TAKING_DIM_AS_GIVEN = frozenset({"cumsum", "cumprod", "logcumsumexp", "slice_backward", "select_backward"})


def review(decision: Decision) -> Remedy:
    checks = (_every_dim_named, _counted_from_the_end, _kept_dims, _pooled_across_ranks, _broadcast_from_one_rank)
    return next(filter(None, (check(decision) for check in checks)), None)


def review_factory(decision: Decision) -> Remedy:
    """For `nn.init.eye_`, each rank would write a whole matrix in place of its shard."""
    out = decision.schema.kwargs_schema.get("out")
    if decision.name != "eye" or not isinstance(out, DTensorSpec) or out.shape != decision.schema.args_schema:
        return None
    # Otherwise torch would reuse its decision for a replicated matrix on a sharded one.
    is_safe = out.is_replicated() and decisions.is_keyed_by(decision.schema, "out")
    return None if is_safe else Handled(kinds.Kind.SPLIT, _own_part_of_eye)


def _own_part_of_eye(op: _torch.Op, args: Any, kwargs: Any) -> Any:
    out = kwargs["out"]
    if _torch.spec_of(out).is_replicated() or out.shape != args:
        op(*args, out=_torch.local_of(out))
        write_back_one(op, out)
        return out
    spec = replicated(_torch.spec_of(out), range(out.device_mesh.ndim))
    whole = torch.eye(*args, dtype=out.dtype, device=_torch.local_of(out).device)
    store(op, out, decisions.wrap(whole, spec), kinds.Kind.SPLIT)
    return out


def _counted_from_the_end(decision: Decision) -> Remedy:
    if decision.stem not in _TAKING_DIM_AS_GIVEN or (dim := decision.argument("dim")) >= 0:
        return None
    if all(sharded_dim(placement) is None for placement in decision.used[0].placements):
        return None
    return Restated(kinds.Kind.SPLIT, "dim", dim + decision.results[0].ndim)


def _kept_dims(decision: Decision) -> Remedy:
    """The rule looks for `keepdim` among the keywords alone, and so names the wrong dimension as sharded."""
    if decision.name != "logsumexp" or "keepdim" in decision.schema.kwargs_schema or not decision.argument("keepdim"):
        return None
    return Restated(kinds.Kind.SPLIT, "keepdim", True, as_keyword=True)


def _pooled_across_ranks(decision: Decision) -> Remedy:
    """Some rules take the second dimension for the channels, even when there is no batch."""
    if (pooling := re.search(r"pool([123])d", decision.name)) is None:
        return None
    found = {
        mesh_dim
        for mesh_dim in decision.mesh_dims()
        for spec in decision.used
        if (dim := sharded_dim(spec.placements[mesh_dim])) is not None and dim >= spec.ndim - int(pooling[1])
    }
    return Replicated(kinds.Kind.SPLIT, found) if found else None


def _broadcast_from_one_rank(decision: Decision) -> Remedy:
    """A dimension of size 1 lies on one rank, which alone cannot give the others their parts of a result."""
    found = [
        mesh_dim
        for mesh_dim in decision.mesh_dims()
        if any(holds(size == 1) for size in _sharded_sizes(decision.used, mesh_dim))
        if (sizes := _sharded_sizes(decision.results, mesh_dim)) and all(holds(size > 1) for size in sizes)
    ]
    return Replicated(kinds.Kind.SPLIT, found) if found else None


def _sharded_sizes(specs: list[DTensorSpec], mesh_dim: int) -> list[int]:
    return [spec.shape[dim] for spec in specs if (dim := sharded_dim(spec.placements[mesh_dim])) is not None]


def _every_dim_named(decision: Decision) -> Remedy:
    """To most reductions an empty list means every dimension, and to their rules, none. `amax`'s gradient has one."""
    dims, spec = decision.argument("dim"), decision.given[0]
    if not isinstance(dims, list | tuple) or dims or not spec.ndim or not decision.is_given("dim"):
        return None
    if not decision.results or not all(type(size) is int and size == 1 for size in decision.results[0].shape):
        return None
    return Restated(kinds.Kind.SPLIT, "dim", list(range(spec.ndim)))
