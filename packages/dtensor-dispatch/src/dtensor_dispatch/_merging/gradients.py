"""Making partial gradients whole, for as long as something reads them.

Afterwards each is partial again, in its own memory, with an equal term on every rank. So its aliases stay right, later
gradients are added to it without communication, and the next reader can find the sum without any either.
"""

import collections
import copy
import math
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _torch
from .._corrections import facts
from .._torch import DTensor, DTensorSpec, decisions, merging, storages
from . import buckets, interruptions

_Item = TypeVar("_Item")
_UNTOUCHED, _WRITTEN = object(), object()
_NORM_ROUNDING = 1e-4  # on a GPU, which kernel takes a norm depends on the others in its list
_UNSEEN_WRITE = (
    "With merge_collectives, a local gradient was changed after clipping through `.data`, numpy or a collective. "
    "Write to the tensor itself, or do so before clipping."
)
_LOST_WRITE = (
    "With merge_collectives, a partial gradient was written to through an older alias while an optimizer's step held "
    "its sum, as one that raises does until the next. Write to `parameter.grad` itself."
)


class _Reduction(NamedTuple):
    spec: DTensorSpec  # of the result
    mesh_dims: tuple[int, ...]
    ranks: int


class _EqualTerms(NamedTuple):
    norm: torch.Tensor  # of this rank's term, to notice a write that autograd does not


class _Pending(NamedTuple):
    gradient: DTensor
    reduction: _Reduction
    fact: object  # what is known of its terms


class Reduced(NamedTuple):
    gradient: Callable[[], DTensor | None]  # the reader may drop it
    partial: DTensorSpec
    reduction: _Reduction
    home: DTensor | None  # over its own memory, if others share that, and so must not see the sum


# By a gradient's spec. The loop knows a spec by its address, so each step must get the same.
_reductions: Any = WeakIdKeyDictionary()


@torch.inference_mode(False)
@torch.no_grad()
def reduce(gradients: Iterable[Any], trusts_earlier: bool) -> list[Reduced]:
    """With `trusts_earlier`, nothing is sent for those that were put back with `remembers`, and not changed since."""
    found = [(one, way) for one in {id(one): one for one in gradients}.values() if (way := _reduction_of(one))]
    # Parts of a flat buffer are left alone, since their owner reads and writes the buffer whenever it likes.
    parts = collections.Counter(storages.state_of(gradient)[0] for gradient, _ in found)
    pending = [
        _Pending(gradient, way, facts.recall(gradient, _WRITTEN) if trusts_earlier else None)
        for gradient, way in found
        if parts[storages.state_of(gradient)[0]] == 1
    ]
    written = [(place, one.reduction) for place, one in enumerate(pending) if one.fact is _WRITTEN]
    for same in _grouped(written, lambda pair: (pair[1].spec.mesh, pair[1].mesh_dims)):
        way, places = same[0][1], hash(tuple(place for place, _ in same))
        interruptions.require_of_all(interruptions.GRADIENT_WRITE, way.spec.mesh, way.mesh_dims, places)
    reduced = []
    for alike in _grouped(pending, lambda one: (*_kind(one.gradient, one.reduction), type(one.fact) is _EqualTerms)):
        way, norms = alike[0].reduction, [one.fact.norm for one in alike if type(one.fact) is _EqualTerms]
        if norms:
            now = torch.stack(merging.norm_of_each([_torch.local_of(one.gradient) for one in alike]))
            is_unchanged = now.isclose(torch.stack(norms), rtol=_NORM_ROUNDING, equal_nan=True)
            merging.assert_on_device(is_unchanged.all(), _UNSEEN_WRITE)
        reduced += [_taken(one.gradient, one.reduction) for one in alike]
        terms = [_torch.local_of(one.gradient) for one in alike]
        merging.multiply_each(terms, way.ranks) if norms else buckets.sum_over(terms, way.spec.mesh, way.mesh_dims)
    return reduced


@torch.inference_mode(False)  # in which a gradient's new memory could not take the next backward
@torch.no_grad()
def put_back(reduced: list[Reduced], remembers: bool) -> None:
    held = [(gradient, one) for one in reduced if (gradient := one.gradient()) is not None]
    held = [(gradient, one) for gradient, one in held if _is_same(_torch.spec_of(gradient), one.reduction.spec)]
    if any(one.home is not None and facts.recall(one.home) is not _UNTOUCHED for _, one in held):
        raise RuntimeError(_LOST_WRITE)
    for gradient, one in held:
        _take_home(gradient, one)
    for alike in _grouped(held, lambda pair: _kind(pair[0], pair[1].reduction)):
        sums, way = [_torch.local_of(gradient) for gradient, _ in alike], alike[0][1].reduction
        if sums[0].dtype is torch.float16:  # whose small values a division would lose, so one rank keeps all
            if any(way.spec.mesh.get_local_rank(dim) for dim in way.mesh_dims):
                merging.zero_each(sums)
            continue
        merging.divide_each(sums, way.ranks)
        for (gradient, _), norm in zip(alike, merging.norm_of_each(sums), strict=True) if remembers else ():
            facts.keep(gradient, _EqualTerms(norm))


def _reduction_of(gradient: Any) -> _Reduction | None:
    if type(gradient) is not DTensor or not any(placement.is_partial() for placement in gradient.placements):
        return None
    spec, local = _torch.spec_of(gradient), storages.without_async(_torch.local_of(gradient))
    is_usual = type(local) is torch.Tensor and not (local.is_meta or local.is_sparse or local.is_inference())
    if not is_usual or gradient.requires_grad or not gradient.is_floating_point() or 0 in gradient.stride():
        return None
    known = _reductions.get(spec)
    if known is None or known[0] != (spec.placements, spec.tensor_meta):
        known = _reductions[spec] = (spec.placements, spec.tensor_meta), _plan(spec)
    return known[1]  # type: ignore[no-any-return]


def _plan(spec: DTensorSpec) -> _Reduction | None:
    mesh_dims = tuple(dim for dim, placement in enumerate(spec.placements) if placement.is_partial())
    if any(spec.placements[dim] != _torch.Partial() for dim in mesh_dims) or spec.mesh.get_coordinate() is None:
        return None
    whole = copy.copy(spec)
    whole.placements = _torch.without_partials(spec.placements)
    return _Reduction(whole, mesh_dims, math.prod(map(spec.mesh.size, mesh_dims)))


def _taken(gradient: DTensor, way: _Reduction) -> Reduced:
    """Give it the spec of its sum, and memory in which that can be made."""
    partial, home = _torch.spec_of(gradient), None
    facts.forget(gradient)
    if isinstance(_torch.local_of(gradient), _torch.AsyncCollectiveTensor):
        decisions.set_contents(gradient, _torch.local_of(gradient).wait(), partial)
    if storages.shares_memory(gradient):
        facts.keep(home := decisions.wrap(_torch.local_of(gradient), partial), _UNTOUCHED)
    local = _torch.local_of(gradient)
    decisions.set_contents(gradient, local if home is None else local.clone(), way.spec)
    return Reduced(weakref.ref(gradient), partial, way, home)


def _take_home(gradient: DTensor, reduced: Reduced) -> None:
    """Give it its old spec, and memory in which the sum can become a term."""
    is_kept = storages.shares_memory(gradient)  # by the reader, as a sum
    local = _torch.local_of(gradient)
    if reduced.home is not None:
        local = _torch.local_of(reduced.home).copy_(local)
    elif is_kept:
        local = local.clone()
    decisions.set_contents(gradient, local, reduced.partial)


def _kind(gradient: DTensor, way: _Reduction) -> tuple[Hashable, ...]:
    return way.spec.mesh, way.mesh_dims, gradient.dtype, gradient.device


def _grouped(items: list[_Item], key: Callable[[_Item], Hashable]) -> Iterable[list[_Item]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()


def _is_same(spec: DTensorSpec, other: DTensorSpec) -> bool:
    return spec is other or spec == other
