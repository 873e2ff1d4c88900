"""`tensor.data = other`."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dtensor_dispatch
from support.dtensors import GRID, assert_equals_plain, describe, put, replayed
from support.ranks import on_ranks


@pytest.fixture
def on():
    with dtensor_dispatch.enabled(strict=True):
        yield


def test_it_shares_memory_with_the_new_data_and_leaves_the_old_alone(line, on):
    weight, new = nn.Parameter(put(GRID, line, Replicate())), put(GRID[:1] + 1, line, Replicate())
    old, version = weight.data, weight._version
    weight.data = new
    assert weight._version == version and weight.requires_grad and weight.is_leaf
    new.mul_(2).squeeze_(0)
    with replayed(None):
        assert_equals_plain(weight + 0, (GRID[:1] + 1) * 2)
    assert_equals_plain(old, GRID)


def test_what_cannot_be_assigned_changes_nothing(line, on):
    weight = nn.Parameter(put(GRID, line, Shard(0)))
    before = describe(weight)
    for data, error, words in [
        (GRID[:2], TypeError, "distribute_tensor"),
        (3, TypeError, "has to be a tensor"),
        (weight.detach().long(), RuntimeError, "floating point"),
    ]:
        with pytest.raises(error, match=words):
            weight.data = data
        assert describe(weight) == before


def test_it_goes_with_the_switch(line):
    weight = put(GRID, line, Replicate())
    with dtensor_dispatch.enabled(strict=True, skip_corrections="assigned_data"):
        weight.data = weight * 2
    assert_equals_plain(weight, GRID)
    assert "data" not in vars(DTensor)


def with_fsdp(model, mesh):
    return fully_shard(model, mesh=mesh, reshard_after_forward=False)


def with_styles(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def train_by_assignment(model):
    parameters, x, results = list(model.parameters()), GRID.sin().double(), []
    for parameter in parameters:
        parameter.data = parameter.data.double()
    for _ in range(3):
        results.append(model(x))
        results[-1].square().sum().backward()
        for parameter in parameters:
            parameter.data, parameter.grad = parameter.data - parameter.grad / 8, None
    model(x)  # which leaves FSDP2's parameters gathered
    for parameter in parameters:
        parameter.data = parameter.data * 2
    getattr(model, "reshard", int)()
    return [*results, model(x)]


@on_ranks(2)
def test_a_model_is_cast_and_trained_by_assignment(mesh):
    dtensor_dispatch.enable(strict=True)
    plain = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))  # whose last rows FSDP2 pads
    expected = train_by_assignment(copy.deepcopy(plain))
    for shard in (with_fsdp, with_styles):
        torch.testing.assert_close(train_by_assignment(shard(copy.deepcopy(plain), mesh)), expected)


def test_fsdp_refuses_another_shape_and_a_late_cast(line, on):
    weight = (layer := fully_shard(nn.Linear(4, 4), mesh=line)).weight
    layer(GRID), layer.reshard()
    before = describe(weight)
    for data, words in [(put(GRID[:2], line, Shard(0)), "its shape"), (weight.detach().double(), "its dtype")]:
        with pytest.raises(ValueError, match=words):
            weight.data = data
    assert describe(layer.weight) == before


@on_ranks(2)
def test_a_padded_parameter_of_fsdp_is_alike_on_all_ranks(mesh):
    dtensor_dispatch.enable(strict=True)
    weight = (layer := fully_shard(nn.Linear(4, 3, bias=False), mesh=mesh)).weight
    weight.data = (new := put(GRID[:3], mesh, Shard(0)))
    new.zero_()
    saved = layer.state_dict()
    weight.data -= 1
    assert_equals_plain(saved["weight"], GRID[:3] - 1)
    weight.data = put(GRID[1:], mesh, Replicate())
    assert weight.placements == (Shard(0),)
    torch.testing.assert_close(layer(torch.eye(4)), GRID[1:].t())


@on_ranks(2, 2)
def test_a_gathered_parameter_stays_in_fsdps_memory(mesh):
    def clamp(module, _):
        module.weight.data = module.weight.data.clamp(-100, 100)

    def train(model):
        model[0].register_forward_pre_hook(clamp)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            (loss := model(GRID.sin()).square().sum()).backward()
            optimizer.step(), optimizer.zero_grad()
        return loss

    dtensor_dispatch.enable(strict=True)
    plain = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    sharded = with_fsdp(with_styles(copy.deepcopy(plain), mesh["tp"]), mesh["dp"])
    torch.testing.assert_close(train(sharded), train(plain))


def test_async_data_is_waited_for(line, on):
    weight = put(GRID, line, Replicate())
    weight.data = put(GRID, line, Shard(0)).redistribute(placements=[Replicate()], async_op=True)
    assert type(copy.deepcopy(weight).to_local()) is torch.Tensor
