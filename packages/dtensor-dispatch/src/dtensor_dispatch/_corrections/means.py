"""Losses that torch reduces as the mean of each rank's mean, which is wrong when ranks have other shares.

Each rank still takes its own mean, and scales it by its share. A sum, or a division by the whole count, could leave the
range of half precision.
"""

import functools
import math
from typing import Any

import torch

from .. import _torch
from .._engine.ops.effects import written_parameters
from .._torch import REPLICATE, DTensorSpec, Partial, decisions
from . import kinds, outs
from .decisions import Decision, Handled, Remedy, Replicated
from .shares import replicated
from .sizes import is_uneven, sharded_dim

_MEAN = 1  # as ops take `reduction`
_WEIGHTED = frozenset({"nll_loss_forward", "nll_loss2d_forward"})  # they also return the weight of their targets


def review(decision: Decision) -> Remedy:
    split = [
        dim for dim in decision.mesh_dims() if any(sharded_dim(s.placements[dim]) is not None for s in decision.used)
    ]
    if not split:
        return None
    averaged = [dim for dim in split if any(spec.placements[dim].is_partial("avg") for spec in decision.results)]
    if decision.name in _WEIGHTED:
        return _handled(decision, _weighted, averaged) if averaged else None
    is_mean_loss = decision.argument("reduction") == _MEAN
    if is_mean_loss and decision.name.endswith("_backward") and decision.argument("total_weight") is None:
        return _handled(decision, _gradient)  # the local op divides by this rank's count
    uneven = [
        dim
        for dim in averaged
        for spec in decision.used
        if (along := sharded_dim(spec.placements[dim])) is not None and is_uneven(spec, along)
    ]
    if not uneven:
        return None
    return _handled(decision, _loss, averaged) if is_mean_loss else Replicated(kinds.Kind.MEAN, uneven)


def _handled(decision: Decision, handler: Any, *details: Any) -> Remedy:
    if written_parameters(decision.op):
        return outs.review(decision, kinds.Kind.MEAN)
    return Handled(kinds.Kind.MEAN, functools.partial(handler, decision.sharding, *details))


def _local_call(sharding: Any, op: _torch.Op, args: Any, kwargs: Any) -> dict[str, Any]:
    kinds.note(kinds.Kind.MEAN, op)
    return _torch.arguments_of(op, *decisions.local_arguments(op, args, kwargs, sharding))


def _run(op: _torch.Op, call: dict[str, Any]) -> Any:
    return op(*call.values())  # none of these ops has a keyword-only parameter


def _counts(local: dict[str, Any], whole: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(math.prod(torch.broadcast_shapes(call["self"].shape, call["target"].shape)) for call in (local, whole))


def _loss(sharding: Any, averaged: list[int], op: _torch.Op, args: Any, kwargs: Any) -> Any:
    call = _local_call(sharding, op, args, kwargs)
    own, total = _counts(call, _torch.arguments_of(op, args, kwargs))
    mean, spec = _run(op, call), sharding.output_spec
    placements = [Partial() if dim in averaged else one for dim, one in enumerate(spec.placements)]
    return decisions.wrap(
        torch.zeros_like(mean) if own == 0 else mean * (own / total), decisions.placed(spec, placements)
    )


def _gradient(sharding: Any, op: _torch.Op, args: Any, kwargs: Any) -> Any:
    call = _local_call(sharding, op, args, kwargs)
    own, total = _counts(call, _torch.arguments_of(op, args, kwargs))
    scaled = call["grad_output"] * (own / torch.sym_max(total, 1))
    return decisions.wrap(_run(op, call | {"grad_output": scaled}), sharding.output_spec)


def _weighted(sharding: Any, averaged: list[int], op: _torch.Op, args: Any, kwargs: Any) -> Any:
    """Equal shares scale by exactly 1. The total weight is returned whole, so the backward need not reduce it again."""
    call = _local_call(sharding, op, args, kwargs)
    mean, weight = _run(op, call)
    own = weight.to(torch.promote_types(weight.dtype, torch.float32))
    if weight.dtype is torch.float16:  # which cannot count past 65,504
        own = torch.where(own.isinf(), _weight_in_float32(call), own)
    loss_spec, weight_spec = sharding.output_spec
    terms = DTensorSpec(weight_spec.mesh, weight_spec.placements, _torch.TensorMeta(own.shape, (), own.dtype))
    total = decisions.moved_local(own, terms, replicated(terms, range(terms.mesh.ndim)))
    share = own * math.prod(terms.mesh.size(dim) for dim in averaged) / total
    # The mean of no targets is NaN, which stays only if no rank has any.
    scaled = torch.where(share == 0, 0, mean * share).to(mean.dtype)
    whole = decisions.placed(weight_spec, [REPLICATE] * terms.mesh.ndim)
    return decisions.wrap(scaled, loss_spec), decisions.wrap(total.to(weight.dtype), whole)


def _weight_in_float32(call: dict[str, Any]) -> Any:
    counted = call["target"] != call["ignore_index"]
    each = counted if call["weight"] is None else call["weight"][call["target"] * counted] * counted
    return each.sum(dtype=torch.float32)
