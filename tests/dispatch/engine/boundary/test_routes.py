"""Redistribution at a new size, which follows the route that torch gave for another."""

import functools
import random
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._redistribute import use_min_cost_redistribution_plan
from torch.distributed.tensor.placement_types import _StridedShard

import dtensor_dispatch
from dtensor_dispatch._torch import rules
from support.compiled import frames_of
from support.dtensors import agrees_with_stock, assert_as_stock, counts, put, replayed
from support.ranks import on_ranks

LENGTHS = (0, 1, 2, 3, 5, 7, 8, 9, 16)
OPTIONS = ({}, {}, {"async_op": True}, {"forward_dtype": torch.bfloat16, "backward_dtype": torch.float64})


def redistribute(x, gradient, **options):
    """To the layout of `gradient`."""
    moved = x.requires_grad_().redistribute(placements=gradient.placements, **options)
    return moved, torch.autograd.grad(moved, x, gradient)


def wrap(x, gradient):
    """The backward of `from_local` redistributes a gradient that arrives in another layout."""
    leaf = x._local_tensor.detach().requires_grad_()
    made = DTensor.from_local(leaf, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())
    return made, torch.autograd.grad(made, leaf, gradient)


def check_random_routes(mesh, count, values, seed=0):
    draw, resized = random.Random(seed), 0
    for _ in range(count):
        ndim, partial = draw.randint(1, 3), Partial(draw.choice(["sum", "avg", "max"]))
        choices = [Replicate(), *map(Shard, range(ndim))]
        source = draw.choices([*choices, partial], k=mesh.ndim)
        target = [draw.choice([*choices, placement]) for placement in source]
        call, is_known = draw.choice([redistribute, redistribute, wrap]), False
        options = draw.choice(OPTIONS) if call is redistribute else {}
        for _ in range(3):
            whole = torch.randn(draw.choices(LENGTHS, k=ndim))
            x, gradient = put(whole, mesh, *source), put(whole.to(options.get("forward_dtype")), mesh, *target)
            run, note = functools.partial(call, x, gradient, **options), (call, x.shape, source, target, options)
            dtensor_dispatch.reset_stats()
            if agrees_with_stock(run, times=1, values=values, note=note):
                continue
            stats = dtensor_dispatch.stats()
            if is_known and not stats.fallbacks:
                assert not stats.misses, note
                resized += bool(stats.resized)
            is_known = True
    assert resized > count, "few new sizes were replayed"


@pytest.mark.parametrize("shape", [(8,), (2, 4), (4, 1, 2), (2, 2, 2)], ids=str)
@dtensor_dispatch.enabled(strict=True, skip_corrections="lost_nan")  # whose result has no gaps from padding
def test_new_sizes_run_stocks_collectives_without_its_planner(fake_world, shape):
    check_random_routes(init_device_mesh("cpu", shape), 30, values=False)


def test_one_change_at_a_new_size_runs_none_of_torchs_redistribution(line):
    put(torch.ones(4, 2), line, Shard(0)).redistribute(line, [Replicate()])
    longer = put(torch.ones(22, 2), line, Shard(0))
    with replayed():
        gathered, frames = frames_of(lambda: longer.redistribute(line, [Replicate()]))
    files = {file.rpartition("/")[2] for file, _ in frames}
    assert gathered.to_local().shape == (22, 2) and "routes.py" in files and "_redistribute.py" not in files


def test_new_sizes_decide_afresh_whether_to_use_a_flattened_mesh(fake_world, uncorrected):
    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("a", "b", "c"))
    for names in (("a", "b"), ("b", "c"), ("a", "b", "c")):
        mesh[names]._flatten()
    for source, target in ((Partial(), Shard(0)), (Partial("avg"), Replicate()), (Shard(0), Replicate())):
        for rows in (16, 12, 7, 8):  # torch merges reduce-scatters only if the rows divide evenly
            ends = [put(torch.ones(rows, 2), mesh, *[placement] * 3) for placement in (source, target)]
            assert_as_stock(functools.partial(redistribute, *ends), values=False, note=(source, target, rows))
    check_random_routes(mesh, 20, values=False)


@on_ranks(2, 2)
def test_new_sizes_give_stocks_values(mesh):
    dtensor_dispatch.enable(strict=True, verify=True, skip_corrections="lost_nan")
    check_random_routes(mesh, 10, values=True)


def test_an_op_redistributes_a_new_size_without_the_planner(square):
    with mock.patch.object(rules, "transforms", wraps=rules.transforms) as planner:
        for rows in (8, 12, 20):
            assert_as_stock(put(torch.ones(rows, 4), square, Partial(), Shard(0)).sin, values=False)
    assert planner.call_count == 1


def test_torch_is_asked_for_each_size_where_it_goes_by_cost(square):
    def check(source, target, lengths):
        for rows in lengths:
            x = put(torch.ones(rows, 4), square, *source)
            counts()
            assert_as_stock(lambda x=x: x.redistribute(square, target), values=False)
            assert counts()[1], rows

    check([_StridedShard(0, split_factor=2), Shard(0)], [Replicate(), Shard(1)], (8, 12))
    plain = [Shard(0), Shard(0)], [Shard(1), Shard(0)]
    check(*plain, (8,))
    with use_min_cost_redistribution_plan():
        check(*plain, (12, 16))
    x = put(torch.ones(20, 4), square, *plain[0])
    with replayed():
        x.redistribute(square, plain[1])
    assert_as_stock(lambda: x.redistribute(square, plain[1]), values=False)
