"""Lookups in a table whose rows are sharded, which hand a mask to the later reduction."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import dtensor_dispatch
from support.dtensors import assert_as_stock, on_stock, put, replayed
from support.ranks import on_ranks


def whole(tensor, mesh):
    return put(tensor, mesh, *[Replicate()] * mesh.ndim)


def by_rows(tensor, mesh, dim=0):
    return put(tensor, mesh, *[Replicate()] * (mesh.ndim - 1), Shard(dim))


@on_ranks((3,), (2, 2))
def test_lookups_give_what_stock_and_plain_tensors_give(mesh):
    dtensor_dispatch.enable(strict=True, verify=True)
    others = [Replicate()] * (mesh.ndim - 1)
    for rows, shape in ((600, (5,)), (601, (2, 3))):
        table = torch.randn(rows, 4)
        for target in (Replicate(), Shard(0), Shard(len(shape))):
            for _ in range(2):
                tokens = torch.randint(rows, shape)

                def run(table=table, tokens=tokens, target=target):
                    weight = by_rows(table, mesh).requires_grad_()
                    found = F.embedding(whole(tokens, mesh), weight)
                    assert "Mask" in type(found.placements[-1]).__name__
                    reduced = found.redistribute(mesh, [*others, target])
                    reduced.to_local().sin().sum().backward()
                    return reduced, weight.grad

                assert_as_stock(run)
                with replayed():
                    reduced, _ = run()
                assert torch.equal(reduced.full_tensor(), table[tokens])


@on_ranks(2, 2)
def test_indices_that_are_also_cut_along_another_mesh_dimension(mesh):
    dtensor_dispatch.enable(strict=True)
    table, places = torch.randn(6, 2), torch.tensor([[1], [0], [0], [1], [1], [0]])
    for layout in ([Replicate()] * 2, [Shard(0)] * 2) * 2:
        found = put(table, mesh, Shard(1), Shard(0)).gather(1, put(places, mesh, *layout))
        assert torch.equal(found.full_tensor(), table.gather(1, places))


@on_ranks(2)
def test_values_that_meet_a_lookup_are_not_taken_for_indices(mesh):
    dtensor_dispatch.enable(strict=True)
    table, tokens, more = torch.randn(4, 8), torch.tensor([0, 3]), torch.randn(2, 8) * 5
    joined = [lambda *pair, join=join: join(pair) for join in (torch.cat, torch.stack)]
    writes = [torch.Tensor.add_, torch.Tensor.copy_, lambda rows, _: (rows.detach()[1:].zero_(), rows)[1]]
    for function in [torch.add, *writes, *joined] * 2:
        result = function(F.embedding(whole(tokens, mesh), by_rows(table, mesh)), whole(more, mesh))
        torch.testing.assert_close(result.full_tensor(), function(table[tokens], more))


@on_ranks(2)
def test_ops_reduce_what_a_lookup_gave(mesh):
    dtensor_dispatch.enable(strict=True, corrections=False)
    table, tokens, places = torch.randn(8, 64), torch.tensor([7, 0, 3, 4]), torch.randint(64, (8, 1))
    weight, by_columns = by_rows(table, mesh), by_rows(table, mesh, 1)

    def look_up():
        return F.embedding(whole(tokens, mesh), weight)

    for run, expected in (
        (lambda: look_up().sin(), table[tokens].sin()),
        (lambda: look_up() + look_up(), 2 * table[tokens]),
        (lambda: F.linear(look_up(), whole(table, mesh)), F.linear(table[tokens], table)),
        (lambda: by_columns.gather(1, whole(places, mesh)), table.gather(1, places)),
    ):
        assert_as_stock(lambda run=run: run().full_tensor(), times=3)
        with replayed():
            torch.testing.assert_close(run().full_tensor(), expected)


@on_ranks(2)
def test_a_rowwise_embedding_is_replayed(mesh):
    dtensor_dispatch.enable(strict=True)
    plain = nn.Embedding(9, 4)
    layer = nn.Embedding.from_pretrained(plain.weight.detach().clone(), freeze=False)
    parallelize_module(layer, mesh, RowwiseParallel(input_layouts=Replicate()))
    for misses in (None, None, 0):
        tokens = torch.randint(9, (2, 3))
        with replayed(misses):
            found = layer(tokens)
            found.sin().sum().backward()
        plain(tokens).sin().sum().backward()
        assert torch.equal(found, plain(tokens))
    assert torch.equal(layer.weight.grad.full_tensor(), plain.weight.grad)


@on_ranks(2)
def test_a_table_of_another_size_gets_its_own_mask(mesh):
    dtensor_dispatch.enable(strict=True)
    for rows in range(400, 406):
        table, tokens = torch.randn(rows, 3), torch.tensor([0, 199, 200, 201, 202, 203, rows - 1])
        with replayed(misses=None):
            assert torch.equal(F.embedding(whole(tokens, mesh), by_rows(table, mesh)).full_tensor(), table[tokens])


@on_ranks(2)
def test_equal_lookups_have_equal_placements_after_their_plan_is_dropped(mesh):
    dtensor_dispatch.enable(strict=True, corrections=False)
    tokens, weight = whole(torch.tensor([7, 0]), mesh), by_rows(torch.randn(8, 64), mesh)
    first = F.embedding(tokens, weight)
    dtensor_dispatch.set_cache_limit(2)
    weight.sin().cos().neg()
    gc.collect()
    with replayed(misses=1):
        assert F.embedding(tokens, weight).placements == first.placements


@on_ranks(2)
def test_a_lookup_can_be_read_again_after_another(mesh):
    dtensor_dispatch.enable(strict=True)
    table = torch.randn(8, 64)
    for misses in (None, 0):
        with replayed(misses):
            first = F.embedding(whole(torch.tensor([7, 0]), mesh), by_rows(table, mesh))
            assert torch.equal(first.full_tensor(), table[[7, 0]])
            second = F.embedding(whole(torch.tensor([0, 7]), mesh), by_rows(table, mesh))
            assert torch.equal(first.full_tensor(), table[[7, 0]]) and torch.equal(second.full_tensor(), table[[0, 7]])


@on_ranks(2)
def test_without_corrections_a_mask_is_used_up_as_on_stock(mesh):
    dtensor_dispatch.enable(strict=True, corrections=False)
    tokens, weight = whole(torch.tensor([7, 0]), mesh), by_rows(torch.randn(8, 64), mesh)

    def reduce_twice():
        found = F.embedding(tokens, weight)
        return found.full_tensor(), found.full_tensor()

    assert_as_stock(reduce_twice, raises=AssertionError)
    with on_stock():
        from_stock = F.embedding(tokens, weight)
    with replayed(misses=None):
        from_stock.full_tensor()
    with pytest.raises(AssertionError, match="only once"):
        from_stock.full_tensor()


def test_lookups_share_a_mask_where_they_do_on_stock(line, uncorrected):
    """Two that share one cannot be pending with different indices, and two that do not are reduced apart."""
    table, tokens, places = torch.randn(8, 64), whole(torch.tensor([7, 0]), line), whole(torch.ones(8, 1).long(), line)
    weight, by_columns = by_rows(table, line), by_rows(table, line, 1)

    def look_up():
        found = [
            *(F.embedding(tokens, weight, padding_idx) for padding_idx in (None, 0, 1)),
            F.embedding(tokens, weight, scale_grad_by_freq=True),
            *(by_columns.gather(dim, places) for dim in (1, -1)),
            by_columns.gather(1, places, sparse_grad=True),
        ]
        placements = [one.placements for one in found]
        return [placements.index(one) for one in placements]

    assert_as_stock(look_up)


def test_a_mode_sees_the_same_reduction_on_a_miss(line, uncorrected):
    tokens, weight = whole(torch.tensor([7, 0]), line), by_rows(torch.randn(8, 64), line)

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    def watch():
        seen.clear()
        found = F.embedding(tokens, weight)
        with Watcher():
            found.full_tensor()
        return seen

    seen = []
    assert_as_stock(watch)


def test_threads_do_not_share_a_mask(line):
    table = by_rows(torch.randn(600, 4), line)

    def look_up(*tokens):
        return F.embedding(whole(torch.tensor(tokens), line), table)

    with replayed(misses=None), ThreadPoolExecutor(1) as other_thread:
        pending = [look_up(0, 599), other_thread.submit(look_up, 599, 0).result()]
        # The fake group leaves this rank's term as it is, in which the other rank's rows are zero.
        assert [found.full_tensor().any(1).tolist() for found in pending] == [[False, True], [True, False]]


def test_zeroing_the_other_ranks_rows_counts_as_a_write(line):
    def run():
        found = F.embedding(whole(torch.tensor([0, 599]), line), by_rows(torch.ones(600, 4), line))
        before = found._local_tensor._version
        found.full_tensor()
        return found._local_tensor._version > before

    assert_as_stock(run)
    with replayed():
        assert run()
