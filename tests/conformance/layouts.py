"""The layouts in which to try a call's operands."""

import itertools
import os

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor._ops._math_ops import _NormPartial
from torch.distributed.tensor.placement_types import _StridedShard

from support.dtensors import RELEASE

SEED = os.environ.get("CONFORMANCE_SEED", "0")
SUM, AVERAGE, PRODUCT, NORM = Partial(), Partial("avg"), Partial("product"), _NormPartial(2)
EXTREMES = Partial("max"), Partial("min")


def can_be(x, partial):
    """Whether it can be taken apart into such terms. Ops on those of a huge number round by more than we allow."""
    if x.dtype is torch.bool:
        return partial in (SUM, PRODUCT)  # as `any` and `all` give
    if not x.dtype.is_signed or x.is_complex() or (x.isfinite() & (x.abs() >= 1e4)).any():
        return False
    if partial is NORM:
        return x.is_floating_point() and bool((x >= 0).all())
    return x.is_floating_point() or partial not in (AVERAGE, PRODUCT)


def placements_for(x, *partials):
    return [Replicate(), *map(Shard, range(x.dim())), *strided_for(x), *(one for one in partials if can_be(x, one))]


def strided_for(x):
    """As if two dimensions had been folded, the second of them sharded. Before torch 2.12, no op makes these."""
    folded = [dim for dim, size in enumerate(x.shape) if size > 2]
    return [_StridedShard(dim, split_factor=2) for dim in folded if RELEASE >= (2, 12)]


def every_line(tensors, partials=(SUM, AVERAGE, PRODUCT, NORM, *EXTREMES)):
    """On a mesh of one dimension: each placement for each tensor alone, and then for all that can have it."""
    choices = [{repr(one): one for one in placements_for(x, *partials)} for x in tensors]
    found = {}
    for name, placement in {name: one for each in choices for name, one in each.items()}.items():
        able = [place for place, each in enumerate(choices) if name in each]
        for places in (*([place] for place in able), able):
            line = [placement if place in places else Replicate() for place in range(len(tensors))]
            found[(name, *places)] = line
    return list(found.values())


def layouts_for(tensors, mesh, chance, most=None):
    """A layout for each tensor, many times over. Each tensor has a turn sharded on each dimension, and two partial.

    In a turn, the other tensors and the other mesh dimensions are replicated, or alike, or placed by chance.
    """
    rarer = chance.choice([*EXTREMES, PRODUCT, *[AVERAGE] * (set(mesh.shape) == {2})])  # a third would round
    turns = [(place, one) for place, x in enumerate(tensors) for one in placements_for(x, SUM, rarer)[1:]]
    chance.shuffle(turns)
    found = {}
    for place, placement in itertools.islice(itertools.cycle(turns), most or max(len(turns), 6)):
        choices = [placements_for(x, placement if placement.is_partial() else SUM) for x in tensors]
        others = chance.choice(["replicated", "alike", "any"])
        line = [
            placement if i == place or (others == "alike" and placement in each) else
            chance.choice(each) if others == "any" else Replicate()
            for i, each in enumerate(choices)
        ]  # fmt: skip
        lines = [line, *(chance.choice([line, list(map(chance.choice, choices))]) for _ in range(mesh.ndim - 1))]
        chance.shuffle(lines)
        found[tuple(zip(*lines, strict=True))] = None
    return list(found)
