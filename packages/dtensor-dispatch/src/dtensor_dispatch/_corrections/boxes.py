"""Which elements of a redistributed copy a view of it covers, and where they lie in the copy's base."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._core import Run, Spec, bridge, local_runs
from .._torch import DTensorSpec, Op, arguments_of
from .shares import replicated
from .sizes import sharded_dim

aten: Any = torch.ops.aten

Box = tuple[slice, ...]
Reach = tuple[int, int, int]  # a dimension, and a start and a stop along it
Overlaps = list[list[tuple[int, int, int]]]  # for each dimension: a start in the copy, one in the base, and a length


def box_around(view: torch.Tensor, whole: torch.Tensor) -> Box:
    """In the indices of `whole`, whose memory the view shares. It may hold more than the view."""
    box = [slice(0, size if view.numel() else 0) for size in whole.shape]
    dims = sorted((dim for dim, size in enumerate(whole.shape) if size > 1), key=whole.stride, reverse=True)
    if not view.numel() or not dims or view.itemsize != whole.itemsize or whole.stride(dims[-1]) != 1:
        return tuple(box)

    def index_at(offset: int) -> Iterator[int]:
        for dim in dims:
            index, offset = divmod(offset, whole.stride(dim))
            yield index

    start = int(view.storage_offset() - whole.storage_offset())
    steps = list(zip(view.shape, view.stride(), strict=True))
    first = last = list(index_at(start))
    for size, stride in steps:
        last = [index + (size - 1) * step for index, step in zip(last, index_at(stride), strict=True)]
    if any(
        index >= whole.size(dim) for index, dim in zip(last, dims, strict=True)
    ):  # the view runs on into the next row
        last = [next(index_at(start + sum((size - 1) * stride for size, stride in steps)))]
    for dim, low, high in zip(dims, first, last, strict=False):
        box[dim] = slice(low, high + 1)
    return tuple(box)


def reach_of(op: Op, args: Any, copy: DTensorSpec) -> Reach | None:
    """The part of a copy that the result of this op, and so any view of that, can show. None for all of it."""
    if op not in (aten.select.int, aten.slice.Tensor):
        return None
    given = arguments_of(op, args, {})
    dim = given["dim"] % copy.ndim
    if any(sharded_dim(placement) == dim for placement in copy.placements) or not copy.shape[dim]:
        return None
    if op is aten.select.int:
        index = args[2] % copy.shape[dim]
        return dim, index, index + 1
    start, stop, _ = slice(given["start"], given["end"]).indices(copy.shape[dim])
    return dim, start, stop


def within(box: Box, reach: Reach | None) -> Box:
    if reach is None:
        return box
    dim, start, stop = reach
    return (*box[:dim], slice(max(box[dim].start, start), min(box[dim].stop, stop)), *box[dim + 1 :])


def overlaps(copy: DTensorSpec, base: DTensorSpec) -> Overlaps | None:
    """None unless every rank's copy is sure to hold all of its base."""
    specs = [_without_partials(copy), _without_partials(base)]
    fewer, more = (
        {dim: [(at, spec.layout.placements[at]) for at in mesh_dims] for dim, mesh_dims in spec.layout.shard_order}
        for spec in specs
    )
    if any(cuts != more.get(dim, [])[: len(cuts)] for dim, cuts in fewer.items()):
        return None
    in_copy, in_base = (local_runs(spec, base.mesh.get_coordinate() or ()) for spec in specs)
    return [list(shared_runs(*pair)) for pair in zip(in_copy, in_base, strict=True)]


def own_runs(spec: DTensorSpec) -> tuple[tuple[Run, ...], ...]:
    """For each dimension, the global indices that this rank holds."""
    return local_runs(_without_partials(spec), spec.mesh.get_coordinate() or ())


def shared_runs(left: Sequence[Run], right: Sequence[Run]) -> Iterator[tuple[int, int, int]]:
    """The indices that both have, as a start along each concatenation of runs, and a length."""
    for (one, before_one), (other, before_other) in itertools.product(_with_starts(left), _with_starts(right)):
        start, stop = max(one.start, other.start), min(one.start + one.length, other.start + other.length)
        if start < stop:
            yield before_one + start - one.start, before_other + start - other.start, stop - start


def pieces(box: Box, found: Overlaps) -> Iterator[tuple[Box, Box]]:
    """The parts of a box of the copy that this rank's base holds, each with its place there."""
    along = [
        [
            (slice(start, stop), slice(start + in_base - in_copy, stop + in_base - in_copy))
            for in_copy, in_base, length in runs
            if (start := max(side.start, in_copy)) < (stop := min(side.stop, in_copy + length))
        ]
        for side, runs in zip(box, found, strict=True)
    ]
    for sides in itertools.product(*along):
        yield tuple(source for source, _ in sides), tuple(target for _, target in sides)


def _with_starts(runs: Sequence[Run]) -> list[tuple[Run, int]]:
    return list(zip(runs, itertools.accumulate((run.length for run in runs), initial=0), strict=False))


def _without_partials(spec: DTensorSpec) -> Spec:
    return bridge.spec_from_torch(
        replicated(spec, [dim for dim, one in enumerate(spec.placements) if one.is_partial()])
    )
