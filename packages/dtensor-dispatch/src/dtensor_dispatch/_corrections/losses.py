"""The backward under `loss_parallel`.

torch's `nll_loss` returns the gradient of the logits in place of its own, and its `log_softmax` passes on whatever it
gets. Here each returns its true gradient. That of `log_softmax` needs each row's sum, which takes an all-reduce, unless
what arrives is the untouched gradient of an `nll_loss`: then the sums are known, and the result has stock's bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _torch
from .._torch import REPLICATE, DTensor, DTensorSpec, Shard, decisions, losses
from . import agreement, facts, kinds, picks
from .sizes import chunk_length, has_piece, sharded_dim

_NONE, _MEAN = 0, 1  # as ops take `reduction`


class Backward(NamedTuple):
    """In parts, since the loop replays `step`."""

    step: Any  # from the op's arguments and the prepared tensors to the gradient, and more. Layouts decide its ops.
    prepare: Any = None  # from the arguments to more tensors, or to None for a call that is left to `otherwise`
    otherwise: Any = None
    finish: Any = None  # takes the results of `step`, and the op's second argument


def handling(stock: Callable[..., Any], op: _torch.Op, args: Any, kwargs: Any) -> Any:
    if not isinstance(args[1], DTensor) or not agreement.is_on(kinds.Kind.LOSS_PARALLEL, args[1].device_mesh):
        return stock(op, args, kwargs)
    backward = BACKWARDS[op]
    if (prepared := backward.prepare(*args) if backward.prepare else ()) is None:
        return backward.otherwise(*args)
    results = backward.step(*args, *prepared)
    if backward.finish:
        backward.finish(*results, args[1])
    return results[0]


def refusing_empty_shards(stock: Callable[..., Any], op: _torch.Op, args: Any, kwargs: Any) -> Any:
    """A rank that has no class would leave out a collective, or raise alone."""
    x = args[0]
    dim = args[1] % max(x.ndim, 1) if isinstance(args[1], int) else _dim_of_classes(x)
    if x.ndim and kinds.is_on(kinds.Kind.EMPTY_SHARD) and has_piece(_torch.spec_of(x), dim, 0):
        raise ValueError(
            f"loss_parallel() needs a class on every rank, but {x.size(dim)} classes leave a rank of {x.device_mesh} "
            "without one. Compute this loss outside of it."
        )
    return stock(op, args, kwargs)


def _pick(gradient: Any, x: DTensor, target: Any, weight: Any, reduction: int, ignored: int, total_weight: Any) -> Any:
    spec, local = _torch.spec_of(x), _torch.local_of(x)
    dim = _dim_of_classes(spec)
    mesh_dim = losses.mesh_dim_of_classes(spec.placements, dim)
    whole = [REPLICATE] * spec.mesh.ndim
    cuts: list[Any] = list(map(sharded_dim, spec.placements))
    by_row = [REPLICATE if cut in (None, dim) else Shard(cut - (cut > dim)) for cut in cuts]
    target = _local(target, by_row).unsqueeze(dim)
    scale = _local(gradient, by_row).unsqueeze(dim) if reduction == _NONE else _local(gradient, whole)
    is_counted = target != ignored
    target = target * is_counted  # as on stock, which shows in the sign of a zero
    if reduction == _MEAN:
        scale = scale / _local(total_weight, whole)
    if weight is not None:
        scale = scale * _local(weight, whole)[target]
    scale = torch.where(is_counted, scale, 0)
    first = chunk_length(x.size(dim), spec.mesh.size(mesh_dim), 0) * spec.mesh.get_local_rank(mesh_dim)
    offset = target - first
    places = offset.clamp(0, local.size(dim) - 1)
    sign = (places != offset).to(local.dtype).sub_(1)
    result = local.new_zeros(local.shape).scatter_(dim, places, (sign * scale).to(local.dtype))
    return decisions.wrap(result, losses.contiguous_spec(spec)), places, sign, scale


def _dim_of_classes(logits: DTensorSpec | torch.Tensor) -> int:
    return min(logits.ndim - 1, 1)


def _local(tensor: Any, placements: Any) -> Any:
    return _torch.local_of(decisions.moved(tensor, placements)) if isinstance(tensor, DTensor) else tensor


def _picks_that_came_directly(gradient: Any, output: DTensor, dim: int, _: Any) -> Any:
    found = picks.recall(gradient)
    if found is None or found.nodes or found.spec.placements != _torch.spec_of(output).placements:
        return None
    return found[:3] if dim % found.places.ndim == _dim_of_classes(found.places) else None


def _through_softmax(_: Any, output: DTensor, dim: int, input_dtype: torch.dtype, *picked: Any) -> Any:
    spec = decisions.with_dtype(losses.contiguous_spec(_torch.spec_of(output)), input_dtype)
    return (decisions.wrap(_fused(_torch.local_of(output), dim, *picked).to(input_dtype), spec),)


def _fused(log_probabilities: Any, dim: int, places: Any, sign: Any, scale: Any) -> Any:
    return log_probabilities.contiguous().exp().scatter_add_(dim, places, sign).mul_(scale)


def _any_gradient_through_softmax(gradient: DTensor, output: DTensor, dim: int, input_dtype: torch.dtype) -> Any:
    spec, local = _torch.spec_of(output), _torch.local_of(output)
    dim %= max(output.ndim, 1)
    if (found := picks.recall(gradient)) and found.nodes and _has_same_classes(found.spec, spec, dim):
        facts.forget(gradient)
        result = decisions.wrap(_fused(found.log_probabilities, _dim_of_classes(found.spec), *found[:3]), found.spec)
        for node in found.nodes:
            result = node(result)
        return result.to(input_dtype)
    kinds.note(kinds.Kind.LOSS_PARALLEL, losses.LOG_SOFTMAX_BACKWARD)
    own = _local(gradient, spec.placements)
    precise = torch.promote_types(own.dtype, torch.float32)
    sums = own.sum(dim, keepdim=True, dtype=precise)
    for mesh_dim, placement in enumerate(spec.placements):
        if sharded_dim(placement) == dim:
            sums = losses.summed(sums, spec.mesh, mesh_dim)
    result = local.to(precise).exp().mul_(-sums).add_(own).to(input_dtype).contiguous()
    return decisions.wrap(result, decisions.with_dtype(losses.contiguous_spec(spec), input_dtype))


def _has_same_classes(picked: DTensorSpec, output: DTensorSpec, dim: int) -> bool:
    """Whether the softmax ran along the dimension that `nll_loss` took for the classes."""
    classes, pairs = _dim_of_classes(picked), zip(picked.placements, output.placements, strict=True)
    is_cut_alike = all((sharded_dim(one) == classes) == (sharded_dim(other) == dim) for one, other in pairs)
    return is_cut_alike and bool(picked.shape[classes] == output.shape[dim])


_NLL_LOSS = Backward(_pick, finish=picks.remember)
BACKWARDS = {
    torch.ops.aten.nll_loss_backward.default: _NLL_LOSS,
    torch.ops.aten.nll_loss2d_backward.default: _NLL_LOSS,
    losses.LOG_SOFTMAX_BACKWARD: Backward(_through_softmax, _picks_that_came_directly, _any_gradient_through_softmax),
}
