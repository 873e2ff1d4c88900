"""Whether the installed torch chooses strategies as `pruning.py` says. If not, it is left to price them all."""

import functools
from typing import Any

from ... import _torch
from ..._torch import rules, strategies
from ..failures import attempt
from ..pruning import Expansion
from ..scope import planning

_R, _S0, _S1, _P = _torch.Replicate(), _torch.Shard(0), _torch.Shard(1), _torch.Partial()
# No real op's. The last two ask the same of the operands, so that there are ties.
_ROWS = [[_R, _R, _R], [_S0, _S0, _S0], [_S1, _S1, _R], [_P, _S1, _R]]
# A shape, the operands' placements, and the options of the expansion.
_EXAMPLES: list[tuple[tuple[int, int], list[Any], list[Any], dict[str, Any]]] = [
    ((4, 4), [_S1, _R], [_R, _R], {}),  # several leave the operands as they are
    ((4, 4), [_R, _R], [_R, _S0], {}),  # several are free
    ((1, 4), [_P, _S1], [_S1, _S0], {}),  # none is free, and some have too little to shard
    ((4, 4), [_S1, _R], [_S0, _P], {"inplace_op": True}),  # the cheapest are not allowed
]


def passes() -> bool:
    # The examples fail while torch searches for every path, and their verdict is kept for good.
    return strategies.are_unpatched() and not rules.always_searches_paths() and _examples_pass()


@functools.cache
def _examples_pass() -> bool:
    return attempt(_try_examples, "torch rejects an example") is True


def _try_examples() -> bool:
    # A collective must have a price even among one rank, and for no data.
    mesh = strategies.mesh_without_groups([[0], [1]])
    with planning(exhaustive=True):
        return _collectives_cost(mesh) and all(_chooses_alike(mesh, *example) for example in _EXAMPLES)


def _collectives_cost(mesh: _torch.DeviceMesh) -> bool:
    strided = [_torch.StridedShard(0, split_factor=2)] * _torch.REDISTRIBUTE_KNOWS_STRIDED_SHARDS
    return all(
        strategies.cost(source, [_R, wanted]) > 0
        for source in strategies.example_sum(mesh, (4, 0), [_R, _S0], [_R, _P]).args_spec
        for wanted in [_R, _S0, _S1, _P, _torch.Partial("max"), *strided]
        if wanted != source.placements[1]
    )


def _chooses_alike(
    mesh: _torch.DeviceMesh, shape: tuple[int, int], left: list[Any], right: list[Any], options: dict[str, Any]
) -> bool:
    expand, schema = getattr(*strategies.EXPANDER), strategies.example_sum(mesh, shape, left, right)
    asked = strategies.with_strategies(schema)
    everything = expand(mesh, asked, _ROWS, **options).strategies
    for given in (schema, None):
        shortlist = Expansion(expand, mesh, asked, _ROWS, options).shortlist(prefers_staying=given is not None)
        if shortlist is None or strategies.choose(shortlist, given) != strategies.choose(everything, given):
            return False
    return True
