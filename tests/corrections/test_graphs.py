"""Compiled graphs: those from before `enable()`, and those whose input is an async tensor."""

import copy
import os
import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.decorators import mark_unbacked
from torch._dynamo.utils import counters
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

import aot_glue
import dtensor_dispatch
from support.dtensors import RELEASE, assert_as_stock, collectives
from support.ranks import on_ranks
from support.truth import difference, spread
from support.values import ROWS, WHOLE, grid, integers

from .test_controls import RIGHT, odd_loss


@pytest.mark.parametrize("compile", [torch.compile, aot_glue.compile], ids=["torch", "aot-glue"])
@on_ranks(2)
def test_an_older_graph_is_compiled_again_only_if_it_needs_a_correction(mesh, compile):
    def gradient():
        x = spread(grid(4), mesh, ROWS).requires_grad_()
        return torch.autograd.grad(even_loss(x, spread(torch.zeros(4), mesh, ROWS)), x)[0]

    loss = compile(lambda x, y: F.mse_loss(x, y), backend="aot_eager")
    even_loss = compile(lambda x, y: F.mse_loss(x, y), backend="aot_eager")  # only its backward is wrong
    sound = compile(lambda x: x.sin().sum(), backend="aot_eager")
    for _ in range(3):
        assert odd_loss(mesh, loss) != RIGHT and difference(gradient(), grid(4)) is None
        sound(spread(grid(4), mesh, ROWS))
    dtensor_dispatch.enable(strict=True)
    assert odd_loss(mesh, loss) == RIGHT and difference(gradient(), grid(4) / 2) is None
    sound(spread(grid(4), mesh, ROWS))
    assert counters["stats"]["unique_graphs"] == 5


@on_ranks(2)
def test_switching_to_and_fro_compiles_once_for_each_side(mesh):
    loss = torch.compile(lambda x, y: F.mse_loss(x, y), backend="aot_eager")
    for _ in range(3):
        odd_loss(mesh, loss)
        with dtensor_dispatch.enabled(strict=True):
            assert odd_loss(mesh, loss) == RIGHT
    assert counters["stats"]["unique_graphs"] == 2


@pytest.mark.skipif(RELEASE < (2, 12), reason="stock raises")
@on_ranks(2)
def test_a_compiled_lookup_is_reduced_where_it_is_on_stock(mesh):
    def run():
        torch._dynamo.reset()
        embed = torch.compile(lambda ids, table, more: F.embedding(ids, table) * 2 + more, backend="aot_eager")
        return embed(spread(integers(0, 3), mesh, WHOLE), spread(grid(4, 8), mesh, ROWS), spread(grid(8), mesh, WHOLE))

    dtensor_dispatch.enable(strict=True)
    assert_as_stock(run, times=1)


@on_ranks(2)
def test_a_lookup_passes_from_one_graph_to_another(mesh):
    dtensor_dispatch.enable(strict=True)
    table = spread(grid(4, 8), mesh, ROWS).requires_grad_()
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        for hits in (0, 1):
            torch._dynamo.reset()
            embed, sine = (
                torch.compile(lambda ids: F.embedding(ids, table)),
                torch.compile(torch.sin, backend="aot_eager"),
            )
            for ids in (integers(0, 3), integers(3, 1)):
                result = sine(embed(spread(ids, mesh, WHOLE)))
                assert difference(result, grid(4, 8)[ids].sin()) is None
                result.sum().backward()
            assert counters["aot_autograd"]["autograd_cache_hit"] == hits
    with pytest.raises(Exception, match="Redistribute the result of a sharded lookup"):
        sine(F.embedding(spread(ids, mesh, WHOLE), table))


def residual(block, h):
    return h + block(h)


def assert_table_trains(mesh, compile, block, model=lambda block, h: block(h)):
    plain, ids = nn.Embedding(8, 4), integers(1, 6, 3)
    ours, compiled = (
        parallelize_module(copy.deepcopy(plain), mesh, RowwiseParallel(input_layouts=WHOLE)),
        compile(block),
    )
    for _ in range(3):
        rows = ours(ids)
        assert type(rows) is AsyncCollectiveTensor
        model(compiled, rows).square().sum().backward()
        model(block, plain(ids)).square().sum().backward()
        torch.testing.assert_close(ours.weight.grad.full_tensor(), plain.weight.grad)


def turned_on(way, backend):
    if "dispatch" in way:
        dtensor_dispatch.enable(strict=True)
    return lambda block: (aot_glue.compile if "glue" in way else torch.compile)(block, backend=backend)


@pytest.mark.parametrize("way", ["dispatch", "glue", "dispatch and glue"])
@on_ranks(2)
def test_an_async_input_keeps_its_gradient(mesh, way):
    compile, layer = turned_on(way, "aot_eager"), nn.Linear(4, 4)
    assert_table_trains(mesh, compile, layer)
    assert_table_trains(mesh, compile, layer, residual)
    if RELEASE < (2, 12):  # which traces an async input as a subclass, and loses a write to it
        return
    leaf = grid(4).requires_grad_()
    written = AsyncCollectiveTensor(grid(4)).add_(leaf)
    assert type(written) is AsyncCollectiveTensor
    (compile(lambda h: h.mul_(2) * 3)(written) + written).sum().backward()
    assert leaf.grad.tolist() == [8] * 4


@pytest.mark.parametrize("way", ["dispatch", "glue"])
@on_ranks(2)
def test_an_async_input_is_not_given_a_plain_inputs_graph_from_disk(mesh, way):
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        compile, layer = turned_on(way, "inductor"), nn.Linear(4, 4, bias=False)
        compile(layer)(torch.ones(3, 4, requires_grad=True) * 1).sum().backward()
        assert counters["aot_autograd"]["autograd_cache_saved"] == 1
        for hits in (0, 1):
            torch._dynamo.reset()
            assert_table_trains(mesh, compile, layer)
            assert counters["aot_autograd"]["autograd_cache_hit"] == hits


@pytest.mark.skipif(RELEASE < (2, 12), reason="Dynamo raises for such an input")
@on_ranks(3)
def test_a_size_that_depends_on_data_may_leave_a_shard_empty(mesh):
    def extremes(x):
        return x.amax(0), x.min(), torch.linalg.vector_norm(x, torch.inf)

    dtensor_dispatch.enable(strict=True)
    compiled = torch.compile(extremes, backend="aot_eager", fullgraph=True)
    for rows in (2, 6):
        mark_unbacked(x := spread(grid(rows, 4), mesh, ROWS), 0)
        with collectives() as issued:
            results = compiled(x)
        assert not issued and not difference(results, extremes(grid(rows, 4)))
