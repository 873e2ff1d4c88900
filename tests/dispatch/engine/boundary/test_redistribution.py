"""Every pair of layouts, on real ranks, against stock."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import dtensor_dispatch
from support.dtensors import RELEASE, agrees_with_stock, assert_as_stock, layouts, on_stock, outcome, put, replayed
from support.ranks import on_ranks

STRIDED = _StridedShard(0, split_factor=2)


def there_and_back(x, target, **options):
    def run():
        leaf = x.detach().requires_grad_(x.is_floating_point())
        moved = leaf.redistribute(placements=target, **options)
        return moved, leaf.requires_grad and torch.autograd.grad(moved, leaf, moved.detach())

    return run


@pytest.mark.parametrize("shape", [(12, 12), (7, 5), (1, 2), (0, 3)], ids=str)
@on_ranks((2,), (3,), (4,), (2, 2))
def test_every_pair_of_layouts(mesh, shape):
    dtensor_dispatch.enable(strict=True)
    whole, coin = torch.randn(shape), random.Random(0)
    for source in layouts(mesh, 2, strided=mesh.ndim == 1):
        x = put(whole, mesh, *source)
        for target in layouts(mesh, 2, partial=False, strided=mesh.ndim == 1):
            run = there_and_back(x, target, async_op=coin.random() < 0.3)
            # torch 2.11 takes any strided shard for an order of plain shards, and a lone one stands for none.
            if RELEASE < (2, 12) and _StridedShard in map(type, source + target):
                assert_as_stock(run, times=1, note=(source, target), raises=ValueError)
                continue
            assert_as_stock(run, times=1, note=(source, target))
            with replayed():
                run()


@on_ranks(2, 2)
def test_the_strided_shards_of_fsdp_over_tensor_parallelism(mesh):
    dtensor_dispatch.enable(strict=True)
    strided = (STRIDED, Shard(0))
    for rows, other in itertools.product((8, 7), layouts(mesh, 2, partial=False)):
        for source, target in ((strided, other), (other, strided)):
            run = there_and_back(put(torch.randn(rows, 3), mesh, *source), target)
            assert_as_stock(run, note=(rows, source, target))
    assert not dtensor_dispatch.stats().fallbacks


@on_ranks((3,), (2, 2))
def test_every_reduction_also_on_a_flattened_mesh(mesh):
    dtensor_dispatch.enable(strict=True, corrections=False)  # stock gathers five columns wrongly
    mesh._flatten() if mesh.ndim > 1 else None
    reductions = [[name] * mesh.ndim for name in ("sum", "avg", "min", "max", "product", "bxor")]
    for names, target in itertools.product(
        [*reductions, ["sum", "avg"][: mesh.ndim]], (Replicate(), Shard(0), Shard(1))
    ):
        whole = torch.randn(4, 5) * 9
        x = put(whole.long() if names[0] == "bxor" else whole, mesh, *map(Partial, names))
        assert_as_stock(there_and_back(x, [target] * mesh.ndim), note=(names, target))
    assert not dtensor_dispatch.stats().fallbacks


@on_ranks((3,), (2, 2))
def test_only_some_ranks_enabled(mesh):
    if dist.get_rank() % 2:
        dtensor_dispatch.enable(strict=True)
    for source, target in itertools.product(layouts(mesh, 2)[::2], layouts(mesh, 2, partial=False)[::2]):
        x = put(torch.randn(7, 5), mesh, *source)
        for run in (there_and_back(x, target), lambda: (x.softmax(0) @ x.t()).full_tensor()):  # noqa: B023
            with on_stock():
                expected = outcome(run)
            assert outcome(run) == expected and not isinstance(expected[0], type), (source, target, expected)
    assert bool(dtensor_dispatch.stats().hits) == dist.get_rank() % 2


def test_an_accelerator_mesh_uses_one_all_to_all():
    from dtensor_core import Shard as CoreShard
    from dtensor_dispatch._engine.collectives.steps import Axis, Steps

    steps = Steps((2, 5), torch.float32)
    steps.change(CoreShard(0), CoreShard(1), Axis(size=3, rank=2, group="g", device_type="cuda"), [8, 5])
    names = [str(step.op).split(".")[1] for step in steps.program().instructions]
    assert names == ["constant_pad_nd", "constant_pad_nd", "contiguous", "shard_dim_alltoall", "slice", "slice"]
    assert steps.shape == [8, 1]


@pytest.mark.parametrize("target", [(Replicate(), STRIDED), (STRIDED, STRIDED)], ids=str)
@dtensor_dispatch.enabled(strict=True, skip_corrections="reshape")  # which finds another route
def test_a_shard_that_torchs_steps_leave_too_short_is_not_padded(square, target):
    x = put(torch.ones(8, 4), square, Shard(0), Replicate())
    if raised := agrees_with_stock(lambda: x.redistribute(square, target), values=False):
        assert raised is (ValueError if RELEASE == (2, 11) else RuntimeError)
    else:
        assert (
            x.redistribute(square, target).to_local().shape == put(torch.ones(8, 4), square, *target).to_local().shape
        )
