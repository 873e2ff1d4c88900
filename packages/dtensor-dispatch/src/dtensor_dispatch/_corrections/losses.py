"""The backward under `loss_parallel`.

torch's `nll_loss` returns the gradient of the logits in place of its own, and its `log_softmax` passes on whatever it
gets. Here each returns its true gradient. That of `log_softmax` needs each row's sum, which takes an all-reduce, unless
what arrives is the untouched gradient of an `nll_loss`: then the sums are known, and the result has stock's bits.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _torch
from .._torch import REPLICATE, DTensor, DTensorSpec, Shard, decisions, losses, storages
from .._torch.frames import hidden_from_dynamo
from . import agreement, copies, kinds, views
from .sizes import chunk_length, has_piece, sharded_dim

_NONE, _MEAN = 0, 1  # as ops take `reduction`


class _Picks(NamedTuple):
    """The gradient of `nll_loss`: in each row, `-scale` at the target. All are local, with one element for a row."""

    dim: int
    places: torch.Tensor
    sign: torch.Tensor  # -1, or 0 if the target is another rank's
    scale: torch.Tensor

    def through_softmax(self, log_probabilities: torch.Tensor) -> torch.Tensor:
        return log_probabilities.exp().scatter_add_(self.dim, self.places, self.sign).mul_(self.scale)


class _Known(NamedTuple):
    """What is known of a gradient that came from `nll_loss`."""

    picks: _Picks
    spec: DTensorSpec  # as it left `nll_loss`
    log_probabilities: torch.Tensor
    nodes: tuple[Any, ...] = ()  # that have rearranged or cast it since


def handling(stock: Callable[..., Any], op: _torch.Op, args: Any, kwargs: Any) -> Any:
    is_on = isinstance(args[1], DTensor) and agreement.is_on(kinds.Kind.LOSS_PARALLEL, args[1].device_mesh)
    return HANDLERS[op](*args) if is_on else stock(op, args, kwargs)


def refusing_empty_shards(stock: Callable[..., Any], op: _torch.Op, args: Any, kwargs: Any) -> Any:
    """A rank that has no class would leave out a collective, or raise alone."""
    x = args[0]
    dim = args[1] % max(x.ndim, 1) if isinstance(args[1], int) else min(x.ndim - 1, 1)
    if x.ndim and kinds.is_on(kinds.Kind.EMPTY_SHARD) and has_piece(_torch.spec_of(x), dim, 0):
        raise ValueError(
            f"loss_parallel() needs a class on every rank, but {x.size(dim)} classes leave a rank of {x.device_mesh} "
            "without one. Compute this loss outside of it."
        )
    return stock(op, args, kwargs)


@hidden_from_dynamo
def _nll_loss_backward(
    gradient: Any, x: DTensor, target: Any, weight: Any, reduction: int, ignored: int, total_weight: Any
) -> DTensor:
    spec, local = _torch.spec_of(x), _torch.local_of(x)
    dim = min(x.ndim - 1, 1)
    mesh_dim = losses.mesh_dim_of_classes(spec.placements, dim)
    whole, by_row = (REPLICATE,) * len(spec.placements), _without_classes(spec.placements, dim)
    target = _local(target, by_row).unsqueeze(dim)
    scale = _local(gradient, by_row).unsqueeze(dim) if reduction == _NONE else _local(gradient, whole)
    is_counted = target != ignored
    target = target * is_counted
    if reduction == _MEAN:
        scale = scale / _local(total_weight, whole)
    if weight is not None:
        scale = scale * _local(weight, whole)[target]
    scale = torch.where(is_counted, scale, 0)
    first = chunk_length(x.size(dim), spec.mesh.size(mesh_dim), 0) * spec.mesh.get_local_rank(mesh_dim)
    offset = target - first
    index = offset.clamp(0, local.size(dim) - 1)
    picks = _Picks(dim, index, (index != offset).to(local.dtype).sub_(1), scale)
    spec = losses.contiguous_spec(spec)
    result = decisions.wrap(
        local.new_zeros(local.shape).scatter_(dim, index, (picks.sign * scale).to(local.dtype)), spec
    )
    if (nodes := losses.nodes_before_log_softmax()) is not None:
        _remember(result, _Known(picks, spec, local))
        for node in nodes:
            _follow_through(node)
    return result


@functools.lru_cache(maxsize=64)
def _without_classes(placements: tuple[Any, ...], dim: int) -> tuple[Any, ...]:
    dims = [sharded_dim(placement) for placement in placements]
    return tuple(REPLICATE if one in (None, dim) else Shard(one - (one > dim)) for one in dims)  # type: ignore[operator]


def _local(tensor: Any, placements: tuple[Any, ...]) -> Any:
    return _torch.local_of(decisions.moved(tensor, placements)) if isinstance(tensor, DTensor) else tensor


def _state_of(gradient: DTensor) -> tuple[int, int, int]:
    """Its memory first. The versions show writes by graphs and to the local tensor, which `views` misses."""
    local = storages.without_async(_torch.local_of(gradient))
    return copies.address_of(local), storages.version_of(gradient), storages.version_of(local)


def _remember(gradient: DTensor, known: _Known) -> None:
    state = _state_of(gradient)
    views.facts[state[0]] = weakref.ref(gradient, functools.partial(_forget, state[0])), state, known


@hidden_from_dynamo
def _forget(address: int, reference: object) -> None:
    if views.facts.get(address, [None])[0] is reference:
        del views.facts[address]


def _take_known(gradient: Any) -> _Known | None:
    if not isinstance(gradient, DTensor) or (now := _state_of(gradient))[0] not in views.facts:
        return None
    reference, state, known = views.facts.pop(now[0])
    return known if reference() is gradient and state == now else None


def _follow_through(node: Any) -> None:
    @hidden_from_dynamo
    def pass_on(results: Any, given: Any) -> None:
        handle.remove()
        if known := _take_known(given[0]):
            _remember(results[0], known._replace(nodes=(*known.nodes, node)))

    handle = node.register_hook(pass_on)


@hidden_from_dynamo
def _log_softmax_backward(gradient: DTensor, output: DTensor, dim: int, input_dtype: torch.dtype) -> Any:
    spec, local = _torch.spec_of(output), _torch.local_of(output)
    dim %= max(output.ndim, 1)
    known = _take_known(gradient)
    if known and _has_same_classes(known, spec, dim):
        # With no node to vouch for it, the input of `nll_loss` may have been shifted.
        source = known.log_probabilities if known.nodes else local
        result = decisions.wrap(known.picks.through_softmax(source.contiguous()), known.spec)
        for node in known.nodes:
            result = node(result)
        return result if result.dtype is input_dtype else result.to(input_dtype)
    own = _local(gradient, spec.placements)
    kinds.note(kinds.Kind.LOSS_PARALLEL, losses.LOG_SOFTMAX_BACKWARD)
    precise = torch.promote_types(own.dtype, torch.float32)
    sums = own.sum(dim, keepdim=True, dtype=precise)
    for mesh_dim, placement in enumerate(spec.placements):
        if sharded_dim(placement) == dim:
            sums = losses.summed(sums, spec.mesh, mesh_dim)
    result = local.to(precise).exp().mul_(-sums).add_(own).to(input_dtype).contiguous()
    return decisions.wrap(result, decisions.with_dtype(losses.contiguous_spec(spec), input_dtype))


def _has_same_classes(known: _Known, output: DTensorSpec, dim: int) -> bool:
    """Whether the softmax ran along the dimension that `nll_loss` took for the classes."""
    if not known.nodes:
        return dim == known.picks.dim and known.spec.placements == output.placements
    pairs = zip(known.spec.placements, output.placements, strict=True)
    is_cut_alike = all((sharded_dim(one) == known.picks.dim) == (sharded_dim(other) == dim) for one, other in pairs)
    return is_cut_alike and bool(known.spec.shape[known.picks.dim] == output.shape[dim])


HANDLERS: dict[_torch.Op, Callable[..., Any]] = {
    torch.ops.aten.nll_loss_backward.default: _nll_loss_backward,
    torch.ops.aten.nll_loss2d_backward.default: _nll_loss_backward,
    losses.LOG_SOFTMAX_BACKWARD: _log_softmax_backward,
}
