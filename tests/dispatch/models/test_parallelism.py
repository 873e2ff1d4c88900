"""torch's own distributed features behave as on stock."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import dtensor_dispatch
from support.dtensors import GRID, RELEASE, assert_as_stock, describe, on_stock, put
from support.ranks import on_ranks


def make_model(tensor_mesh=None, data_mesh=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 6), nn.LayerNorm(6))
    if tensor_mesh:
        parallelize_module(model, tensor_mesh, {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()})
    return fully_shard(model, mesh=data_mesh) if data_mesh else model


def train(model, call=lambda model, x: model(x)):
    optimizer, losses = torch.optim.AdamW(model.parameters(), foreach=False), []
    for length in (4, 4, 7):
        loss = call(model, torch.randn(2, length, 6, requires_grad=True)).sin().sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, list(model.parameters())


def assert_trains_as_stock(run):
    dtensor_dispatch.enable(strict=True)
    with on_stock():
        run()
    assert_as_stock(run)
    assert dtensor_dispatch.stats().hits


@pytest.mark.parametrize(("tensor", "data"), [(True, False), (False, True), (True, True)])
@on_ranks(2, 2)
def test_tensor_parallelism_and_fsdp(mesh, tensor, data):
    assert_trains_as_stock(lambda: train(make_model(tensor and mesh["tp"], data and mesh["dp"])))


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
@on_ranks(2)
def test_activation_checkpointing(mesh, kind):
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    assert_trains_as_stock(lambda: train(make_model(mesh), functools.partial(checkpoint, **options)))


@on_ranks(2)
def test_torch_compile_whole(mesh):
    dtensor_dispatch.enable(strict=True)

    def run():
        torch._dynamo.reset()
        model = parallelize_module(make_model(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return describe(train(torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=False)))

    with on_stock():
        expected = run()
    assert run() == expected


@on_ranks(2)
def test_loss_parallel_after_the_same_ops_were_warm(mesh):
    def run():
        logits, labels = put(GRID.cos(), mesh, Shard(1)).requires_grad_(), torch.tensor([0, 3, 1, 2])
        gathered = F.cross_entropy(logits, put(labels, mesh, Replicate()))
        with loss_parallel():
            sharded = F.cross_entropy(logits, labels)
            return gathered, sharded, torch.autograd.grad(sharded, logits)

    assert_trains_as_stock(run)


@on_ranks(2, 2)
def test_what_we_save_loads_on_stock(mesh, tmp_path):
    dtensor_dispatch.enable(strict=True)
    model, stream = make_model(mesh["tp"], mesh["dp"]), io.BytesIO()
    train(model)
    state = model.state_dict()
    dcp.save(state, checkpoint_id=tmp_path)
    torch.save(state, stream)
    dist.barrier()
    dtensor_dispatch.disable()

    restored = make_model(mesh["tp"], mesh["dp"]).state_dict()
    dcp.load(restored, checkpoint_id=tmp_path)
    assert b"dtensor_" not in stream.getvalue().replace(b"_dtensor_spec", b"")
    if RELEASE < (2, 12):  # torch 2.11 leaves its own placement off the list
        torch.serialization.add_safe_globals([_StridedShard])
    for loaded in (restored, torch.load(io.BytesIO(stream.getvalue()))):
        assert all(torch.equal(loaded[name].to_local(), state[name].to_local()) for name in state)


@on_ranks(2)
def test_deepcopy_swap_tensors_and_data(mesh):
    def run():
        first, second = put(GRID, mesh, Shard(0)).neg(), put(GRID[0], mesh, Replicate()).exp()
        clone = copy.deepcopy(first).add_(1)
        torch.utils.swap_tensors(first, second)
        model = make_model(mesh).double()
        model[0].weight.data.mul_(2)
        return first * 2, second * 2, clone, list(copy.deepcopy(model).parameters())

    assert_trains_as_stock(run)
