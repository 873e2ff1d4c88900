"""The collectives of `torch.distributed._functional_collectives`, called from Python."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed._functional_collectives as funcol

import dtensor_dispatch
from support.dtensors import GRID, assert_as_stock, declined, replayed
from support.fused import hits, numbers, python_calls
from support.ranks import on_ranks

c10d = torch.ops._c10d_functional


@on_ranks(2)
def test_values_and_gradients_are_stocks(mesh):
    dtensor_dispatch.enable(strict=True)
    calls = [
        lambda x: funcol.all_reduce(x, "sum", mesh),
        lambda x: funcol.all_gather_tensor(x.contiguous(), 1, mesh.get_group()),
        lambda x: funcol.reduce_scatter_tensor(x.contiguous(), "sum", 0, (mesh, 0)),
        lambda x: funcol.all_reduce_coalesced([x, x * 2], "sum", mesh)[1],
    ]

    def run(call, x):
        result = call(x)
        return result, result.requires_grad and torch.autograd.grad((result * result).sum(), x)

    for call in calls:
        for context in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            for x in (numbers(4, 6, seed=mesh.get_rank()), numbers(6, 4).t().requires_grad_()):
                with context():
                    dtensor_dispatch.reset_stats()
                    assert_as_stock(functools.partial(run, call, x))
                    assert hits()["functional collective"] >= 2


def test_no_kernel_is_python_when_autograd_records_nothing(line):
    def kernels():
        called = python_calls(lambda: funcol.all_reduce(GRID, "sum", line).wait())
        return {"autograd_impl", "backend_impl", "__new__"} & set(called)

    with replayed():
        assert kernels() == set()
    dtensor_dispatch.disable()
    assert len(kernels()) == 3


@on_ranks(1)
def test_other_peoples_kernels_and_patches_are_called(mesh):
    dtensor_dispatch.enable(strict=True)
    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        library.impl("all_gather_into_tensor", lambda x, *_, **__: x + 1, "Autograd", allow_override=True)
        assert torch.equal(c10d.all_gather_into_tensor(GRID, 2, "no group"), GRID + 1)
    stock = funcol.AsyncCollectiveTensor.__new__
    patch = mock.Mock(side_effect=stock)
    with mock.patch.object(funcol.AsyncCollectiveTensor, "__new__", patch), declined("patched"):
        funcol.all_reduce(GRID, "sum", mesh).wait()
    assert patch.call_count == 1


@on_ranks(1)
def test_kernels_replaced_before_we_are_on_are_called(mesh):
    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        library.impl("all_gather_into_tensor", lambda x, *_, **__: x + 1, "Autograd", allow_override=True)
        library.impl("all_reduce_", lambda x, *_, **__: x + 2, "Autograd")
        library.impl("_wrap_tensor_autograd", lambda x: x + 3, "CompositeExplicitAutograd", allow_override=True)
        dtensor_dispatch.enable(strict=True)
        assert torch.equal(c10d._wrap_tensor_autograd(GRID), GRID + 3)
        assert torch.equal(c10d.all_gather_into_tensor(GRID, 2, "no group"), GRID + 1)
        assert torch.equal(c10d.all_reduce_(GRID, "sum", "no group"), GRID + 2)


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_kernel_that_wraps_otherwise_is_called_whether_we_are_on_or_off():
    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        library.impl("_wrap_tensor_autograd", lambda x: x + 3, "CompositeExplicitAutograd", allow_override=True)
        assert_as_stock(lambda: c10d._wrap_tensor_autograd(GRID))
        assert torch.equal(c10d._wrap_tensor_autograd(GRID), GRID + 3)
    with replayed():
        assert type(c10d._wrap_tensor_autograd(GRID)) is funcol.AsyncCollectiveTensor
