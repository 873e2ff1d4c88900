"""Chains of reshapes, through strided shards and dimensions that are sharded twice."""

import collections
import functools
import itertools
import math
import os
import random

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

import dtensor_dispatch
from dtensor_dispatch._corrections import reshapes
from support.dtensors import RELEASE, on_stock, put
from support.lockstep import Lockstep
from support.ranks import on_ranks
from support.truth import Verdict, judge

ROUNDS = int(os.environ.get("SHAPE_ROUNDS", "1"))
makes_strided_shards = pytest.mark.skipif(RELEASE < (2, 12), reason="its views refuse to make strided shards")


def regrouped(chance, factors):
    """A shape with these factors, in any order."""
    shape = []
    for factor in chance.sample(factors, len(factors)):
        shape += [shape.pop() * factor if shape and chance.random() < 0.5 else factor]
    return shape


def random_spec(chance, mesh, shape):
    placements = [
        chance.choice([Shard(dim), _StridedShard(dim, split_factor=chance.choice([2, 3, 4]))])
        for dim in chance.choices(range(len(shape)), k=mesh.ndim)
    ]
    meta = TensorMeta(torch.Size(shape), torch.empty(shape).stride(), torch.float32)
    return DTensorSpec(mesh, tuple(placements), meta, use_strided_shard_as_shard_order=False)


def indices_held(spec, coordinate):
    held = torch.arange(math.prod(spec.shape)).view(spec.shape)
    for placement, count, rank in zip(spec.placements, spec.mesh.shape, coordinate, strict=True):
        held = placement._split_tensor(held, count, with_padding=False)[0][rank]
    return held.flatten().tolist()


@makes_strided_shards
def test_the_check_agrees_with_the_indices_that_torch_gives_each_rank(line, square):
    chance, counts = random.Random(0), collections.Counter()
    for _ in range(600 * ROUNDS):
        mesh, factors = chance.choice([line, square]), chance.choices([2, 2, 2, 3, 4], k=chance.randint(2, 4))
        specs = [random_spec(chance, mesh, regrouped(chance, factors)) for _ in range(2)]
        ranks = torch.ones(mesh.shape).nonzero().tolist()
        is_right = all(indices_held(specs[0], rank) == indices_held(specs[1], rank) for rank in ranks)
        assert is_right == (not reshapes.misplaced_along(*specs)), specs
        counts[is_right] += 1
    assert min(counts.values()) > 30 and len(counts) == 2, counts


def reshaped(x, shapes):
    return functools.reduce(torch.Tensor.view, shapes, x)


def with_gradient(x, shapes):
    result = reshaped(x.requires_grad_(), shapes)
    return torch.autograd.grad(result, x, result.detach().cos())[0]


def written_through(x, shapes):
    reshaped(x, shapes).mul_(3)
    return x


def outcome(lockstep, use, whole, mesh, placements, shapes):
    def call():
        lockstep.issued.clear()
        result = use(put(whole, mesh, *placements), shapes)
        seen.extend([result.placements, *lockstep.issued])
        return result

    seen = []
    return judge(lockstep, call, use(whole.clone(), shapes))[0], seen


@makes_strided_shards
@on_ranks((2,), (2, 2))
def test_random_chains_are_never_wrong_and_keep_what_stock_gets_right(mesh):
    dtensor_dispatch.enable(strict=True)
    chance, counts = random.Random(mesh.size()), collections.Counter()
    with Lockstep().watching() as lockstep:
        for _ in range(20 * ROUNDS):
            shape = chance.sample([2, 3, 4, 4], 3)
            placements = chance.choices([Shard(0), Shard(1), Shard(2), Replicate()], [1, 4, 2, 1], k=mesh.ndim)
            shapes = [[-1], regrouped(chance, shape)]
            use = chance.choice([reshaped, reshaped, with_gradient, written_through])
            case = lockstep, use, torch.randn(shape), mesh, placements, shapes
            with on_stock():
                stock = outcome(*case)
            for ours in (outcome(*case), outcome(*case)):
                assert ours == stock if stock[0] is Verdict.RIGHT else ours[0] <= Verdict.RAISES, (
                    use,
                    shape,
                    placements,
                    shapes,
                    ours,
                    stock,
                )
            counts[stock[0], ours[0]] += 1
    mended = counts[Verdict.WRONG, Verdict.RIGHT] + counts[Verdict.RAISES, Verdict.RIGHT]
    assert counts[Verdict.RIGHT, Verdict.RIGHT] and mended, counts


@makes_strided_shards
def test_a_right_reshape_is_planned_once_for_all_lengths(square):
    def fold(length):
        x = put(torch.ones(4, length, 3), square, Shard(0), Shard(1))
        dtensor_dispatch.reset_stats()
        return x.view(-1, 3).view(4, length, 3)

    with dtensor_dispatch.enabled(strict=True):
        fold(10), fold(14)
        assert dtensor_dispatch.stats().resized == 2


@pytest.mark.skipif(RELEASE < (2, 13), reason="it cannot compile such a size")
def test_a_size_that_depends_on_data_compiles_as_on_stock(square):
    x = put(torch.ones(4, 6, 3), square, Shard(0), Replicate())
    torch._dynamo.decorators.mark_unbacked(x, 1)
    with dtensor_dispatch.enabled(strict=True):
        flat = torch.compile(lambda x: x.flatten(0, 1) * 2, backend="eager", dynamic=True, fullgraph=True)(x)
    assert (flat.shape, flat.placements) == ((24, 3), x.placements)


@on_ranks(2, timeout=100)
def test_a_tensor_with_no_element_takes_any_empty_shape(mesh):
    """On stock, nearly half of these never return."""
    dtensor_dispatch.enable(strict=True)
    shapes = [shape for count in (1, 2, 3) for shape in itertools.product((0, 1, 2), repeat=count) if 0 in shape]
    for before, after in itertools.product(shapes, repeat=2):
        result = put(torch.empty(before), mesh, Replicate()).reshape(after)
        assert result.shape == result.full_tensor().shape == after, (before, after)
    rows = put(torch.empty(3, 0, 2), mesh, Shard(0)).flatten(-2)
    assert (rows.placements, rows.to_local().shape) == ((Shard(0),), (2 - mesh.get_rank(), 0))
    for shape in ((0, 4, 6), (4, 0, 6)):
        assert put(torch.empty(shape), mesh, Shard(2)).view(-1, 6).to_local().shape == (0, 3)
    assert put(torch.empty(0, 6), mesh, Shard(1)).view(0, 4, 6).full_tensor().shape == (0, 4, 6)
    assert put(torch.empty(0, 8), mesh, Shard(1)).view(0, 2, 4).placements == (Shard(1),)
