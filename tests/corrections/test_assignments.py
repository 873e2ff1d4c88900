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


def test_fsdp_refuses_data_in_another_layout(line, on):
    weight = (layer := fully_shard(nn.Linear(4, 4), mesh=line)).weight
    before = describe(weight)
    with pytest.raises(ValueError, match="FSDP2 manages this parameter"):
        weight.data = put(GRID, line, Replicate())
    assert describe(layer.weight) == before
