"""Losses that torch reduces as the mean of each rank's mean, which is wrong when ranks have other shares."""

import functools
import math
from typing import Any

import torch

from .. import _torch
from .._torch import REPLICATE, DTensor, Partial, decisions
from . import kinds
from .decisions import Decision, Handled, Remedy, Replicated, by_name
from .sizes import is_uneven, sharded_dim

_MEAN, _SUM = 1, 2  # as ops take `reduction`
_WEIGHTED = frozenset({"nll_loss_forward", "nll_loss2d_forward"})  # they also return the weight of their targets


def review(decision: Decision) -> Remedy:
    split = [
        dim for dim in decision.mesh_dims() if any(sharded_dim(s.placements[dim]) is not None for s in decision.used)
    ]
    if not split:
        return None
    averaged = [dim for dim in split if any(spec.placements[dim].is_partial("avg") for spec in decision.results)]
    if decision.name in _WEIGHTED:
        return Handled(kinds.Kind.MEAN, functools.partial(_weighted, decision.sharding)) if averaged else None
    is_mean_loss = decision.argument("reduction") == _MEAN
    if is_mean_loss and decision.name.endswith("_backward") and decision.argument("total_weight") is None:
        return Handled(kinds.Kind.MEAN, _gradient_of_sum)  # the local op would divide by this rank's count
    uneven = [
        dim
        for dim in averaged
        for spec in decision.used
        if (along := sharded_dim(spec.placements[dim])) is not None and is_uneven(spec, along)
    ]
    if not uneven:
        return None
    return Handled(kinds.Kind.MEAN, _from_sum) if is_mean_loss else Replicated(kinds.Kind.MEAN, uneven)


def _count(call: dict[str, Any]) -> Any:
    return math.prod(torch.broadcast_shapes(call["self"].shape, call["target"].shape))


def _summing(op: _torch.Op, call: dict[str, Any]) -> Any:
    kinds.note(kinds.Kind.MEAN, op)
    parameters = [one for one in _torch.schema_of(op).arguments if not one.kwarg_only]
    call = call | {"reduction": _SUM}
    positional = [call.pop(one.name, one.default_value) for one in parameters]
    return op(*positional, **call)


def _from_sum(op: _torch.Op, args: Any, kwargs: Any) -> Any:
    call = by_name(op, args, kwargs)
    return _summing(op, call) / _count(call)


def _gradient_of_sum(op: _torch.Op, args: Any, kwargs: Any) -> Any:
    call = by_name(op, args, kwargs)
    return _summing(op, call | {"grad_output": call["grad_output"] / _count(call)})


def _weighted(sharding: decisions.OutputSharding, op: _torch.Op, args: Any, kwargs: Any) -> Any:
    """Scale each rank's mean by its share of the weight. If the shares are equal, that is by exactly 1."""
    loss, weight = decisions.run_as_decided(op, args, decisions.describe_call(op, args, kwargs), sharding)
    own = _torch.local_of(weight).to(torch.promote_types(weight.dtype, torch.float32))
    averaged = [placement.is_partial("avg") for placement in loss.placements]
    terms = DTensor.from_local(own, loss.device_mesh, [Partial() if each else REPLICATE for each in averaged])
    total = _torch.local_of(decisions.moved(terms, [REPLICATE] * len(averaged)))
    share = own * math.prod(size for size, each in zip(loss.device_mesh.shape, averaged, strict=True) if each) / total
    local = _torch.local_of(loss)
    # The mean of no targets is NaN, which stays only if no rank has any.
    scaled = torch.where(share == 0, 0, local * share).to(local.dtype)
    kinds.note(kinds.Kind.MEAN, op)
    return decisions.wrap(scaled, _torch.spec_of(loss)), weight
