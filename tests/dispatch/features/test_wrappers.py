"""The shortcuts around functional collectives, hooks and steps, and under a default device."""

import contextlib
import sys

import pytest
import torch
import torch.distributed._functional_collectives as funcol
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.overrides import BaseTorchFunctionMode
from torch.profiler import profile, record_function

import dtensor_dispatch
from dtensor_dispatch._features.wrappers import shortcuts
from support import fsdp
from support.dtensors import RELEASE, assert_as_stock, replayed
from support.merging import Gated
from support.ranks import on_ranks


@contextlib.contextmanager
def answered(name, expected=True):
    before = sum(one.answered for one in shortcuts[name])
    yield
    assert (sum(one.answered for one in shortcuts[name]) > before) == expected


@pytest.mark.skipif(sys.version_info[:2] == (3, 11), reason="this Python goes past a function's entry point")
@pytest.mark.parametrize("requires_grad", [False, True])
@on_ranks(2)
def test_a_functional_collective_is_as_on_stock(mesh, requires_grad):
    def run():
        x = torch.full((2, 3), mesh.get_rank() + 1.0, requires_grad=requires_grad)
        results = funcol.all_reduce(x, "sum", mesh), funcol.all_reduce(x, "max", mesh.get_group())
        return results, [one.completed for one in results]

    dtensor_dispatch.enable(strict=True)
    with answered("a collective's result", not requires_grad):
        assert_as_stock(run)


@on_ranks(2)
def test_layers_keep_their_plans_under_a_default_device_and_under_no_other_mode(mesh):
    def run():
        model.zero_grad()
        with torch.device("meta"):
            result = model(x)
            result.sum().backward()
            assert torch.empty(1).is_meta and torch.ones(1, device="cpu").add(other=1).item() == 2
        return result.detach(), [parameter.grad for parameter in model.parameters()]

    dtensor_dispatch.enable(strict=True)
    styles = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    model, x = parallelize_module(Gated(), mesh, styles), torch.ones(2, 4, 8)
    assert_as_stock(run, times=3)
    with replayed(), answered("calls under a default device"):
        run()
    assert not dtensor_dispatch.stats().taken_apart
    with BaseTorchFunctionMode():
        run()
    assert any("function mode" in reason for _, reason in dtensor_dispatch.stats().taken_apart)


def test_an_optimizers_range_is_left_out_only_while_nobody_listens(line):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    with answered("an optimizer's ranges"):
        optimizer.step()
    with answered("an optimizer's ranges", False), record_function("the user's own"):
        pass
    with profile() as profiler, answered("an optimizer's ranges", False):
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profiler.events()]


@pytest.mark.skipif(RELEASE < (2, 13), reason="another decorator is on its hooks")
def test_fsdps_hooks_are_called_directly(line):
    model = fsdp.make_model(line)
    with answered("FSDP2's hooks"):
        fsdp.step(model)
    assert all(parameter.grad is not None for parameter in model.parameters())
