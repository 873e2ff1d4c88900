"""Reading a partial tensor as a number."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Partial

import dtensor_dispatch
from dtensor_dispatch._corrections import agreement, numbers
from support.dtensors import collectives
from support.ranks import on_ranks
from support.truth import spread
from support.values import ROWS, SUM, WHOLE, grid, integers

impatient = mock.patch.object(numbers, "PATIENCE", 0.2)


@on_ranks((2,), (3,), (2, 2))
def test_every_way_of_reading_gives_the_whole_value(mesh):
    dtensor_dispatch.enable(strict=True)
    rows = [ROWS] * mesh.ndim
    x, labels = spread(grid(12), mesh, *rows), spread(torch.arange(12) % 11, mesh, *rows)
    for _ in range(3):
        assert x.sum().item() == pytest.approx(grid(12).sum().item(), abs=1e-6)
        assert float(x.norm()) == pytest.approx(float(grid(12).norm())) and int(labels.max()) == 10
        assert (labels == 10).any() and not (labels < 10).all()
        assert spread(integers(7), mesh, *rows).item() == 7  # which lies on one rank
        assert spread(torch.tensor(1.5, dtype=torch.bfloat16), mesh, *[Partial("max")] * mesh.ndim).item() == 1.5
    assert F.one_hot(labels).shape == (12, 11)


@on_ranks(2, 2)
def test_only_the_ranks_that_hold_its_terms_take_part(mesh):
    dtensor_dispatch.enable(strict=True)
    total = spread(torch.tensor(3.0), mesh, SUM, WHOLE)
    if mesh.get_local_rank("tp") == 0:
        assert total.item() == 3


@on_ranks(2)
def test_a_rank_that_reads_alone_gets_an_error_and_sends_nothing(mesh):
    dtensor_dispatch.enable(strict=True)
    total = spread(torch.tensor(3.0), mesh, SUM)
    if mesh.get_rank() == 0:
        with impatient, collectives() as issued, pytest.raises(RuntimeError, match=r"full_tensor\(\) on every rank"):
            total.item()
        assert not issued
    dist.barrier()
    assert total.item() == total.full_tensor() == 3


@on_ranks(2)
def test_a_late_rank_never_meets_another_call(mesh):
    dtensor_dispatch.enable(strict=True)
    for turn, reader in enumerate([0, 1, 0, 1]):
        total = spread(torch.tensor(float(turn)), mesh, SUM)
        if turn > 1 or mesh.get_rank() == reader:
            with impatient, pytest.raises(RuntimeError, match="in time"):
                total.item()
        dist.barrier()


@on_ranks(2)
def test_ranks_that_come_through_other_calls_do_not_meet(mesh):
    def scalar(tensor):
        return tensor.item()

    dtensor_dispatch.enable(strict=True)
    first, second = (spread(torch.tensor(value), mesh, SUM) for value in (1.0, 2.0))
    with impatient, pytest.raises(RuntimeError, match="in time"):
        if mesh.get_rank():
            scalar(first)
        else:
            scalar(second)


@on_ranks(2)
def test_a_restart_forgets_a_rank_that_was_left_waiting(mesh):
    dtensor_dispatch.enable(strict=True)
    total, found = spread(torch.tensor(3.0), mesh, SUM), []
    for readers in ([0], [0, 1]):
        agreement._standings.clear(), numbers._closed.clear(), dtensor_dispatch.clear_cache()  # as in a new process
        total.neg(), dist.barrier()
        with mock.patch.object(numbers, "PATIENCE", 60 if 1 in readers else 0.2), contextlib.suppress(RuntimeError):
            found += [total.item() for rank in readers if rank == mesh.get_rank()]
    assert found == [3]


@on_ranks(2)
def test_earlier_meetings_earn_a_slow_rank_more_time(mesh):
    dtensor_dispatch.enable(strict=True)
    total, store = spread(torch.tensor(3.0), mesh, SUM), dist.distributed_c10d._get_default_store()
    for turn in range(30):
        time.sleep(0.5 * (turn == 29) * mesh.get_rank())
        with mock.patch.object(numbers, "PATIENCE", 0.01 if turn == 29 else 60):
            assert total.item() == 3
    assert store.num_keys() < 30


@on_ranks(2)
def test_another_thread_and_a_graph_get_an_error(mesh):
    dtensor_dispatch.enable(strict=True)
    total = spread(torch.tensor(3.0), mesh, SUM)
    with ThreadPoolExecutor(1) as pool:
        assert "main thread" in str(pool.submit(total.item).exception())
    with pytest.raises(Exception, match="full_tensor"):
        torch.compile(lambda x: x.item() + 1, backend="aot_eager", fullgraph=True)(total)
    assert torch.compile(lambda x: x.item() + 1, backend="aot_eager")(total) == 4  # after a graph break
