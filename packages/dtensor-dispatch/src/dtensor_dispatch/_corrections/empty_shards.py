"""Ops that reject an empty tensor. A rank with an empty shard raises, while the others go on to the next collective."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from .._torch import DTensor, DTensorSpec, decisions
from . import kinds, lookups
from .decisions import Decision, Handled, Remedy, Replicated, dtype_of
from .shares import replicated
from .sizes import has_piece, has_symbols, is_uneven, may_have_piece, may_hold, sharded_dim

aten: Any = torch.ops.aten

# They need an element along each dimension that they reduce.
_REDUCTIONS = frozenset({"max", "min", "amax", "amin", "aminmax", "_foreach_max"})
_NORMS = frozenset({"linalg_vector_norm", "_foreach_norm"})
# They allow an empty batch, but need an element along every other dimension.
_ON_IMAGES = re.compile(r"pool[123]d|pad[123]d|upsample|grid_sampler|im2col|col2im")


def review(decision: Decision) -> Remedy:
    found = {place: dims for place, spec in enumerate(decision.used) if (dims := _emptying(spec, _needed(decision)))}
    if not found:
        return None
    cut: set[Any] = {sharded_dim(decision.used[0].placements[mesh_dim]) for mesh_dim in found.get(0, ())}
    if (neutral := _neutral(decision)) is not None and not any(has_piece(decision.used[0], dim, 0) for dim in cut):
        return Handled(kinds.Kind.EMPTY_SHARD, functools.partial(_padded, decision.sharding, cut, neutral))
    is_listed = _torch.works_on_lists(decision.name)
    return Replicated(kinds.Kind.EMPTY_SHARD, set().union(*found.values()), found.keys() if is_listed else None)


def _neutral(decision: Decision) -> float | None:
    """An element that changes no result of this reduction, if there is one."""
    dtype, order = dtype_of(decision.used[0]), decision.argument("ord")
    if len(decision.results) != 1 or decision.schema.kwargs_schema.keys() - {"dtype"}:
        return None
    if decision.name == "linalg_vector_norm":
        return 0 if order > 0 else math.inf
    if decision.name not in ("max", "min", "amax", "amin") or dtype is torch.bool:
        return None
    least, most = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return least if "max" in decision.name else most


def _padded(sharding: Any, dims: set[int], neutral: float, op: _torch.Op, args: Any, kwargs: Any) -> Any:
    """For a size that depends on data. Its shards are seldom empty, so they are not worth gathering."""
    kinds.note(kinds.Kind.EMPTY_SHARD, op)
    (local, *rest), keywords = decisions.local_arguments(op, args, kwargs, sharding)
    for dim in dims:
        local = torch.cat([local, local.new_full((*local.shape[:dim], 1, *local.shape[dim + 1 :]), neutral)], dim)
    return decisions.wrap(op(local, *rest, **keywords), sharding.output_spec)


def depends_on_sizes(decision: Decision) -> bool:
    """Whether another uneven size might leave a shard empty."""
    return _needed(decision) is not None and any(
        is_uneven(spec, dim) for spec in decision.used if not has_symbols(spec) for dim in range(spec.ndim)
    )


def _needed(decision: Decision) -> Callable[[int, int], bool] | None:
    """Given a dimension and how many there are: whether the op needs an element along it."""
    if decision.name in _NORMS:
        order = decision.argument("ord")
        if not isinstance(order, int | float) or 0 <= order < math.inf:
            return None
    elif decision.name.startswith("_fft_"):  # MKL rejects an empty batch, or crashes
        return lambda dim, count: True
    elif "batch_norm" in decision.name and decision.argument("training") is not False:  # the backward even crashes
        return lambda dim, count: dim == min(1, count - 1)
    elif decision.name in ("embedding", "gather") and any(map(lookups.is_mask, decision.results[0].placements)):
        along = decision.argument("dim") or 0  # a rank looks up its first row in place of those that it lacks
        return lambda dim, count: dim == along % count
    elif _ON_IMAGES.search(decision.name):
        with_batch = 5 if "3d" in decision.name else 4  # with fewer dimensions, there may be none
        return lambda dim, count: dim > 0 or count < with_batch
    elif decision.name not in _REDUCTIONS or decision.argument("other") is not None:
        return None
    given = decision.argument("dim")
    dims = [given] if isinstance(given, int) else given
    return lambda dim, count: not dims or dim in dims or dim - count in dims


def _emptying(spec: DTensorSpec, is_needed: Callable[[int, int], bool] | None) -> set[int]:
    """The mesh dimensions that leave some rank without an element."""
    if is_needed is None:
        return set()
    dims = enumerate(map(sharded_dim, spec.placements))
    needed = {mesh_dim: dim for mesh_dim, dim in dims if dim is not None and is_needed(dim, spec.ndim)}
    return {at for at, dim in needed.items() if may_hold(spec.shape[dim] != 0) and may_have_piece(spec, dim, 0)}


def _index_of_extreme(stock: Callable[..., Any], op: _torch.Op, args: Any, kwargs: Any) -> Any:
    tensor, *rest = args
    if isinstance(tensor, DTensor):
        spec, along = _torch.spec_of(tensor), rest[0] if rest else kwargs.get("dim")
        if mesh_dims := _emptying(spec, lambda dim, count: along in (None, dim, dim - count)):
            kinds.note(kinds.Kind.EMPTY_SHARD, op)
            tensor = decisions.moved(tensor, replicated(spec, mesh_dims).placements)
    return stock(op, (tensor, *rest), kwargs)


HANDLERS = dict.fromkeys((aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim), _index_of_extreme)
