"""Reaching torch's choice of a strategy without building and pricing every candidate.

A rule lists *rows*: the ways to place an op's results and operands along one mesh dimension. torch *expands* them into
a *candidate* for each combination of one row per dimension, drops those that its filters reject, and prices the rest.
No such cost is negative, so it then takes

1. the last candidate that is free and leaves the arguments as they are, unless the op works on lists, or else
2. the first of the cheapest.

We go through the combinations in that order of preference, and have torch build, filter and price them one by one.
The *shortlist* is what it takes to decide. torch then chooses from that, as it would have from all.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ... import _torch
from ..._engine.shapes.choices import total_cost
from . import prices, strategies


class _Row(NamedTuple):
    whole: Sequence[Any]
    wanted: list[Any]  # for each operand


class _Combination:
    """Stands for a rule's rows. torch iterates over them once for each mesh dimension, and gets that one's row."""

    def __init__(self, rows: Iterable[_Row]) -> None:
        self._rows = iter(rows)

    def __iter__(self) -> Iterator[Sequence[Any]]:
        return iter([row.whole for row in itertools.islice(self._rows, 1)])


class Expansion:
    """One call of torch's `expand_to_full_mesh_op_strategy`, which has not been made yet."""

    def __init__(
        self, expand: Callable[..., Any], mesh: _torch.DeviceMesh, schema: Any, rows: list[Any], options: dict[str, Any]
    ) -> None:
        self._expand: Callable[[Any], Any] = lambda chosen: expand(mesh, schema, _Combination(chosen), **options)
        self._mesh = mesh
        arguments = schema.args_strategy
        self._operands = arguments + schema.kwargs_strategy
        self._sources = [operand.strategies[0].output_spec for operand in self._operands]
        self.arguments = self._sources[: len(arguments)]
        first = options.get("input_index", 1)
        self._rows = [_Row(row, [placement for placement in row[first:] if placement is not None]) for row in rows]
        placements = [*(row.wanted for row in self._rows), *(source.placements for source in self._sources)]
        self._kinds = set(map(type, itertools.chain.from_iterable(placements)))

    def shortlist(self, prefers_staying: bool) -> list[Any] | None:
        """None if torch must see every candidate. That includes when there is none, which it has its own words for."""
        if not self._is_ordinary():
            return None
        free = [[row for row in self._rows if self._may_be_free(row, dim)] for dim in range(self._mesh.ndim)]
        staying = [[row for row in rows[::-1] if self._stays(row, dim)] for dim, rows in enumerate(free)]
        for per_dimension in (staying, free) if prefers_staying else (free,):
            for combination in itertools.product(*per_dimension):
                candidate = self._build(combination)
                if candidate is not None and total_cost(candidate) == 0:
                    return [candidate]
        # What a search finds depends on the targets that were priced before, so those must all be, in torch's order.
        if _torch.StridedShard in self._kinds or not all(map(strategies.goes_straight, self._sources)):
            return None
        return self._cheapest()

    def _is_ordinary(self) -> bool:
        """Otherwise a candidate that we would skip might make torch raise."""
        return (
            len({tuple(placement is None for placement in row.whole) for row in self._rows}) == 1
            and len(self._rows[0].wanted) == len(self._sources) > 0
            and all(len(operand.strategies) == 1 for operand in self._operands)
            and all(source.mesh == self._mesh for source in self._sources)
            and self._kinds <= prices.PLAIN_PLACEMENTS
            and (_torch.REDISTRIBUTE_KNOWS_STRIDED_SHARDS or _torch.StridedShard not in self._kinds)
            and all(placement.dim >= 0 for row in self._rows for placement in row.whole if _is_shard(placement))
            and all(
                wanted.dim < source.ndim
                for row in self._rows
                for source, wanted in zip(self._sources, row.wanted, strict=True)
                if _is_shard(wanted)
            )
        )

    def _may_be_free(self, row: _Row, dim: int) -> bool:
        return all(map(may_be_free, (source.placements[dim] for source in self._sources), row.wanted))

    def _stays(self, row: _Row, dim: int) -> bool:
        return [source.placements[dim] for source in self.arguments] == row.wanted[: len(self.arguments)]

    def _build(self, combination: Iterable[_Row]) -> Any:
        """The candidate, or None if a filter rejects it."""
        try:
            return next(iter(self._expand(combination).strategies), None)
        except RuntimeError as error:
            if strategies.says_no_candidate(error):
                return None
            raise

    def _cheapest(self) -> list[Any] | None:
        """The winner and the runner-up, which tells whether another size could have another winner."""
        columns = [self._costs_of(operand) for operand in range(len(self._sources))]
        totals = list(map(sum, zip(*columns, strict=True)))  # summed as torch does, so that ties are the same
        combinations = list(itertools.product(self._rows, repeat=self._mesh.ndim))
        found: dict[int, Any] = {}
        for place in sorted(range(len(totals)), key=totals.__getitem__):
            if len(found) == 2 or (found and totals[place] == math.inf):
                break
            if (candidate := self._build(combinations[place])) is not None:
                if total_cost(candidate) != totals[place]:
                    return None
                found[place] = candidate
        return [found[place] for place in sorted(found)] or None

    def _costs_of(self, operand: int) -> Iterator[float]:
        """For each combination. Many ask the same of one operand, and that is priced once."""
        wanted = [row.wanted[operand] for row in self._rows]
        names = list(map(repr, wanted))
        cost = prices.costs_from(self._sources[operand], dict(zip(names, wanted, strict=True)))
        return map(cost, itertools.product(names, repeat=self._mesh.ndim))


class Pruning:
    """The shortlists of one plan. Each is right only if it goes to torch's chooser as it is, which is checked."""

    def __init__(self, prefers_staying: bool) -> None:
        self._prefers_staying = prefers_staying
        self._waiting: object = None  # what the chooser must be given next
        self._misled = False

    def shorten(self, expansion: Expansion) -> strategies.OpStrategy | None:
        if (candidates := expansion.shortlist(self._prefers_staying)) is None:
            return None
        self._misled |= self._waiting is not None
        self._waiting = _question(candidates, expansion.arguments if self._prefers_staying else None)
        return strategies.OpStrategy(candidates)

    def see_choice(self, strategy: strategies.OpStrategy, op_schema: _torch.OpSchema | None = None) -> None:
        if self._waiting is not None:
            self._misled |= self._waiting != _question(strategy.strategies, op_schema.args_spec if op_schema else None)
            self._waiting = None

    def is_sound(self) -> bool:
        """False if a rule did more with a shortlist than return it. The plan must then be made again, in full."""
        return not self._misled and self._waiting is None


def may_be_free(given: Any, wanted: Any) -> bool:
    """It takes a collective to undo a shard or a partial. torch puts no price on undoing a strided shard."""
    return type(given) not in (_torch.Shard, _torch.Partial) or bool(given == wanted)


def _question(candidates: list[Any], arguments: Sequence[_torch.DTensorSpec] | None) -> object:
    """All that the chooser looks at."""
    offers = [
        (one, [list(costs) for costs in one.redistribute_cost or ()], _placements(one.input_specs))
        for one in candidates
    ]
    return offers, _placements(arguments)


def _placements(specs: Sequence[_torch.DTensorSpec] | None) -> object:
    return None if specs is None else [spec.placements for spec in specs]


def _is_shard(placement: Any) -> bool:
    return isinstance(placement, _torch.Shard | _torch.StridedShard)
