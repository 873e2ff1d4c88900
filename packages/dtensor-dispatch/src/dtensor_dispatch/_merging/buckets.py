"""Reducing partial gradients in buckets, for as long as something reads them.

Afterwards each is partial again, in its own memory, with an equal term on every rank. So its aliases stay right, later
gradients are added to it without communication, and the next reader can find the sum without any either.
"""

import collections
import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _torch
from .._corrections import facts
from .._torch import DTensor, DTensorSpec, autograd, decisions, storages
from . import choice

_EQUAL_TERMS = object()


class _Reduction(NamedTuple):
    spec: DTensorSpec  # of the result
    mesh_dims: tuple[int, ...]
    ranks: int


class Reduced(NamedTuple):
    gradient: DTensor
    partial: DTensorSpec
    reduction: _Reduction
    home: torch.Tensor | None  # its local tensor, if others share that, and so must not see the sum


# By a gradient's spec. The loop knows a spec by its address, so each step must get the same.
_reductions: Any = WeakIdKeyDictionary()


def reduce(gradients: Iterable[Any], trusts_earlier: bool) -> list[Reduced]:
    """With `trusts_earlier`, nothing is sent for those that were put back with `remembers`, and not changed since."""
    found = [(one, way) for one in {id(one): one for one in gradients}.values() if (way := _reduction_of(one))]
    unequal = [(one, way) for one, way in found if not (trusts_earlier and facts.recall(one) is _EQUAL_TERMS)]
    for mesh in {way.spec.mesh: None for _, way in unequal}:
        choice.agree(mesh)
    to_send = {id(one) for one, _ in unequal}
    alike, equal = collections.defaultdict(list), collections.defaultdict(list)
    with torch.no_grad():
        reduced = [_taken(gradient, way) for gradient, way in found]
        for gradient, way in found:
            local = _torch.local_of(gradient)
            if id(gradient) in to_send:
                alike[way.spec.mesh, way.mesh_dims, local.dtype, local.device].append(local)
            else:
                equal[way.ranks].append(local)
        for (mesh, mesh_dims, *_), terms in alike.items():
            for bucket in _buckets(terms):
                _sum(bucket, mesh, mesh_dims)
        for ranks, terms in equal.items():
            autograd.multiply_each(terms, ranks)
    return reduced


def put_back(reduced: list[Reduced], remembers: bool) -> None:
    unchanged = [one for one in reduced if (one.reduction.spec,) == (_torch.spec_of(one.gradient),)]  # `is` comes first
    sums = collections.defaultdict(list)
    with torch.no_grad():
        for gradient, partial, way, home in unchanged:
            if home is not None:  # two gradients may have the same, so it is not divided in place
                local = torch.div(_torch.local_of(gradient), way.ranks, out=home)
            elif storages.shares_memory(gradient):  # the reader has kept the sum
                local = _torch.local_of(gradient) / way.ranks
            else:
                sums[way.ranks].append(local := _torch.local_of(gradient))
            decisions.set_contents(gradient, local, partial)
        for ranks, locals_ in sums.items():
            autograd.divide_each(locals_, ranks)
    for gradient, *_ in unchanged:
        facts.keep(gradient, _EQUAL_TERMS) if remembers else facts.forget(gradient)


def _reduction_of(gradient: Any) -> _Reduction | None:
    if type(gradient) is not DTensor or gradient.requires_grad or 0 in gradient.stride():
        return None
    spec = _torch.spec_of(gradient)
    if not any(placement.is_partial() for placement in spec.placements):
        return None
    local = storages.without_async(_torch.local_of(gradient))
    if type(local) is not torch.Tensor or local.is_meta or local.is_sparse or local.is_inference():
        return None
    known = _reductions.get(spec)
    if known is None or known[0] != (spec.placements, spec.tensor_meta):
        known = _reductions[spec] = (spec.placements, spec.tensor_meta), _plan(spec)
    return known[1] if gradient.is_floating_point() else None


def _plan(spec: DTensorSpec) -> _Reduction | None:
    mesh_dims = tuple(dim for dim, placement in enumerate(spec.placements) if placement.is_partial())
    if any(spec.placements[dim] != _torch.Partial() for dim in mesh_dims) or spec.mesh.get_coordinate() is None:
        return None
    whole = copy.copy(spec)
    whole.placements = tuple(_torch.REPLICATE if one.is_partial() else one for one in spec.placements)
    return _Reduction(whole, mesh_dims, math.prod(map(spec.mesh.size, mesh_dims)))


def _taken(gradient: DTensor, way: _Reduction) -> Reduced:
    """Give it the spec of its sum, and memory in which that can be made."""
    partial = _torch.spec_of(gradient)
    if isinstance(_torch.local_of(gradient), _torch.AsyncCollectiveTensor):
        decisions.set_contents(gradient, _torch.local_of(gradient).wait(), partial)
    home = _torch.local_of(gradient) if storages.shares_memory(gradient) else None
    decisions.set_contents(gradient, _torch.local_of(gradient) if home is None else home.clone(), way.spec)
    return Reduced(gradient, partial, way, home)


def _buckets(terms: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for term in terms:
        if bucket and size + term.nbytes > choice.BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(term)
        size += term.nbytes
    yield bucket


def _sum(terms: list[torch.Tensor], mesh: _torch.DeviceMesh, mesh_dims: tuple[int, ...]) -> None:
    is_flat = len(terms) == 1 and terms[0].is_contiguous()
    sizes = [term.numel() for term in terms]
    flat = terms[0].view(-1) if is_flat else terms[0].new_empty(sum(sizes))
    pieces = [piece.view(term.shape) for piece, term in zip(flat.split(sizes), terms, strict=True)]
    if not is_flat:
        autograd.copy_each(pieces, terms)
    for mesh_dim in mesh_dims:
        autograd.sum_in_place(flat, mesh, mesh_dim)
    if not is_flat:
        autograd.copy_each(terms, pieces)
