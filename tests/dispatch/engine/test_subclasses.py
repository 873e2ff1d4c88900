"""Local tensors that are subclasses take the fast path, and are asked for the ops that stock asks for."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import dtensor_dispatch
from support.dtensors import RELEASE, assert_as_stock, declined, replayed
from support.ranks import on_ranks
from support.subclasses import Logged, Watching


def wrapped(kind, mesh, placement, dtype=torch.float32):
    torch.manual_seed(mesh.get_rank() * (not placement.is_replicate()))
    local = kind(torch.randn(4, 6, dtype=dtype)).requires_grad_()
    return local, DTensor.from_local(local, mesh, [placement])


def with_gradient(kind, mesh, placement, call, **options):
    Logged.log.clear()
    local, x = wrapped(kind, mesh, placement, **options)
    result = call(x).to_local()
    result.backward(kind(torch.ones(result.shape, dtype=result.dtype)))
    return result.detach(), local.grad, [str(one) for one in Logged.log if not isinstance(one, tuple) or kind is Logged]


LOCAL_CALLS = {
    "pointwise": lambda x: (x * 2 + x).sin(),
    "in place": lambda x: x.clone().mul_(3),
    "transpose": lambda x: x.t(),
    "foreach": lambda x: torch._foreach_mul([x, x.cos()], 2.0)[1],
    "cast": lambda x: x.to(torch.float64),
}
MOVING_CALLS = {
    "view": (Shard(0), lambda x: x.view(-1, 2, 3)),
    "product": (Shard(1), lambda x: torch.mm(x, x.t())),
    "linear": (Shard(1), lambda x: F.linear(x, x.cos())),
    "operand": (Partial(), lambda x: x.sin()),
    "gather": (Shard(0), lambda x: x.redistribute(placements=[Replicate()])),
    "gather columns": (Shard(1), lambda x: x.redistribute(placements=[Replicate()])),
    "scatter": (Partial(), lambda x: x.redistribute(placements=[Shard(1)])),
    "cut": (Replicate(), lambda x: x.redistribute(placements=[Shard(0)], forward_dtype=torch.float64)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(2)
def test_ops_and_the_boundary_are_replayed_as_on_stock(mesh, dtype):
    dtensor_dispatch.enable(strict=True)
    calls = [(kind, name, Shard(0), call) for kind in (Logged, Watching) for name, call in LOCAL_CALLS.items()]
    calls += [(Logged, name, *how) for name, how in MOVING_CALLS.items() if RELEASE >= (2, 13)]
    for kind, name, placement, call in calls:

        def run():
            return with_gradient(kind, mesh, placement, call, dtype=dtype)  # noqa: B023

        assert_as_stock(run, note=(kind, name))
        with replayed():
            assert type(run()[1]) is kind


@on_ranks(2)
def test_a_class_with_a_torch_function_is_shown_what_stock_calls_from_python(mesh):
    def run():
        _, x = wrapped(Watching, mesh, Shard(0))
        Logged.log.clear()
        return x.view(-1, 3).to_local().detach(), [str(one) for one in Logged.log if "aten.view" in str(one)]

    dtensor_dispatch.enable(strict=True)
    with declined("__torch_function__"):
        assert_as_stock(run)


def test_fake_tensors_stay_on_torchs_path_with_advice_for_the_user(line):
    fake = FakeTensorMode().from_tensor(torch.ones(2, 2))
    with declined("fake"):
        DTensor.from_local(fake, line, [Shard(0)]) + 1
    dtensor_dispatch.report(rank=None, file=(text := io.StringIO()))
    assert __file__.rpartition("/")[2] in text.getvalue() and "needs no change" in text.getvalue()


class Fickle(Logged):
    """Only some of its instances give results of this class."""

    keeps_class = True

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        keeps = getattr(args[0], "keeps_class", True)
        if not (keeps or op.is_view):
            return op(args[0].inner, *args[1:], **(kwargs or {}))
        result = super().__torch_dispatch__(op, types, args, kwargs)
        result.keeps_class = keeps
        return result


@on_ranks(2)
def test_a_gather_waits_whatever_class_its_result_has(mesh):
    def run():
        locals_ = Fickle(torch.ones(2, 3)), Fickle(torch.ones(2, 3))
        locals_[1].keeps_class = False
        return [type(DTensor.from_local(local, mesh, [Shard(0)]).full_tensor()).__name__ for local in locals_]

    dtensor_dispatch.enable(strict=True)
    assert_as_stock(run)
    assert run()[1] == "Tensor"
