"""Reshapes whose result has a placement that puts its values in the wrong positions.

A reshape keeps the order of the elements, and so does a shard. So a decision is right exactly if it leaves each flat
index with the rank that had it. No data is needed to check that.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .._core import Spec, bridge, local_runs
from .._engine import scope
from .._torch import DTensorSpec, StridedShard, decisions
from .decisions import Decision, Remedy, Replicated, dtype_of
from .kinds import Kind
from .shares import replicated
from .sizes import holds, sharded_dim


class _Owner(NamedTuple):
    """Along one mesh dimension, flat index `i` belongs to rank `i % period // chunk`."""

    period: int
    chunk: int
    uneven: tuple[int, ...] = ()  # what else it takes to tell, if the chunks are not all alike


def review(decision: Decision) -> Remedy:
    if len(decision.results) != 1 or any(holds(size == 0) for size in decision.used[0].shape):
        return None
    source = decision.used[0]
    misplaced = misplaced_along(*_in_same_units(source, decision.results[0]))
    cut_dims = {sharded_dim(source.placements[dim]) for dim in misplaced} - {None}
    found = [dim for dim, one in enumerate(source.placements) if sharded_dim(one) in cut_dims]
    return Replicated(Kind.RESHAPE, found) if found else None


def _in_same_units(*specs: DTensorSpec) -> list[DTensorSpec]:
    """For a view as another dtype, a wide element counts as a last dimension of narrow ones."""
    least = min(dtype_of(spec).itemsize for spec in specs)
    widths = [dtype_of(spec).itemsize // least for spec in specs]
    return [spec if n == 1 else decisions.with_last_dim(spec, n) for spec, n in zip(specs, widths, strict=True)]


def misplaced_along(source: DTensorSpec, result: DTensorSpec) -> list[int]:
    """The mesh dimensions along which some element may change hands. There are none exactly if none does."""
    before, after = _owners(source), _owners(result)
    doubts = [dim for dim in range(source.mesh.ndim) if not _are_same(before.get(dim), after.get(dim))]
    if not doubts:
        return []
    scope.depend_on_sizes()
    if free_unbacked_symbols(source.shape):  # which prove nothing, so torch is trusted with ordinary shards
        return doubts if any(isinstance(one, StridedShard) for one in source.placements) else []
    is_unsure = any(dim in side and side[dim].uneven for dim in doubts for side in (before, after))
    return [] if is_unsure and _hold_the_same(source, result) else doubts


def _are_same(left: _Owner | None, right: _Owner | None) -> bool:
    if left is None or right is None or len(left.uneven) != len(right.uneven):
        return left is right
    pairs = zip((*left[:2], *left.uneven), (*right[:2], *right.uneven), strict=True)
    return all(holds(one == other) for one, other in pairs)


def _owners(spec: DTensorSpec) -> dict[int, _Owner]:
    """By mesh dimension."""
    found: dict[int, _Owner] = {}
    for dim, mesh_dims in spec.shard_order or spec.compute_default_shard_order(spec.placements):
        cuts = [(at, spec.mesh.size(at), getattr(spec.placements[at], "split_factor", 1)) for at in mesh_dims]
        cuts = [cut for cut in cuts if cut[1] > 1]
        size, step = spec.shape[dim], math.prod(spec.shape[dim + 1 :])
        tangled = _Owner(size * step, step, tuple(itertools.chain(*cuts)))
        found |= _along(size, step, cuts) or {at: tangled for at, _, _ in cuts}
    return found


def _along(size: int, step: int, cuts: list[tuple[int, int, int]]) -> dict[int, _Owner] | None:
    """For one dimension, whose neighbours lie `step` apart. None if a cut is not the same in all that it cuts."""
    found: dict[int, _Owner] = {}
    earlier: list[tuple[_Owner, int]] = []  # with their numbers of ranks, from the innermost
    for mesh_dim, count, factor in cuts:
        if any(owner.uneven for owner, _ in earlier) or not holds(size % factor == 0):
            return None
        length, place = size // factor, 0
        is_even = holds(length % count == 0)
        period, chunk = length * step, (length if is_even else length + count - 1) // count * step
        for inner, ranks in earlier:  # this cut does not see what those have taken away
            if holds(inner.chunk % period == 0):
                break
            if not holds(chunk % inner.chunk == 0) or not holds(period % inner.chunk == 0):
                return None
            period, chunk, place = period * ranks, chunk * ranks, place + 1
        found[mesh_dim] = _Owner(period, chunk, () if is_even else (step,))
        earlier.insert(place, (found[mesh_dim], count))
        size //= count
    return found


def _hold_the_same(*specs: DTensorSpec) -> bool:
    """The slow way, by listing every rank's indices. A graph is then specialised to these sizes."""
    left, right = map(_with_numbers, specs)
    ranks = itertools.product(*map(range, left.layout.mesh.shape))
    pairs = (itertools.zip_longest(_flat_runs(left, rank), _flat_runs(right, rank)) for rank in ranks)
    return all(one == other for one, other in itertools.chain.from_iterable(pairs))


def _with_numbers(spec: DTensorSpec) -> Spec:
    shards = replicated(spec, [dim for dim, one in enumerate(spec.placements) if one.is_partial()])
    return Spec(bridge.layout_from_torch(shards), map(int, spec.shape), [0] * spec.ndim, "bool")


def _flat_runs(spec: Spec, coordinate: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Starts and stops, of which no two touch."""
    runs = local_runs(spec, coordinate)
    last = max((dim for dim, _ in spec.layout.shard_order), default=-1)
    steps = [math.prod(spec.shape[dim + 1 :]) for dim in range(last + 1)]
    if last < 0:
        yield 0, math.prod(spec.shape)
        return
    outer = ([index for run in held for index in range(run.start, sum(run))] for held in runs[:last])
    start = stop = 0
    for indices, run in ((indices, run) for indices in itertools.product(*outer) for run in runs[last]):
        first = sum(index * step for index, step in zip((*indices, run.start), steps, strict=True))
        if first != stop:
            yield from [(start, stop)] * (start < stop)
            start = first
        stop = first + run.length * steps[last]
    yield from [(start, stop)] * (start < stop)
