import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, _redistribute

import dtensor_dispatch
from support.dtensors import GRID, RELEASE, put, replayed
from support.programs import FAKE_MESH, run_code


def test_a_million_hits_leak_nothing(line):
    x = put(GRID, line, Shard(0)).requires_grad_()
    plain, shard, whole = x.detach(), [Shard(0)], [Replicate()]

    def work(rounds):
        for _ in range(rounds):
            torch.cat((x * 2).exp().chunk(2, 1), 1).t()
            torch._foreach_mul([plain.mul_(1), plain], 2)
            DTensor.from_local(x.to_local(), line, shard).redistribute(line, whole, async_op=True).to_local().t() + 1
        gc.collect()
        return [sys.getrefcount(held) for held in (x, x._spec, x._local_tensor, line, shard[0], DTensor)]

    work(10)  # what earlier tests left may take more than one collection to go
    counts, blocks = work(10), sys.getallocatedblocks()
    with replayed():
        assert work(72_000) == counts
    assert dtensor_dispatch.stats().hits > 1_000_000 and sys.getallocatedblocks() < blocks + 500


@pytest.mark.parametrize("with_ops", [True, False])
def test_plans_keep_no_tensor_mesh_or_group(fake_world, with_ops):
    group = dist.new_group([2, 3])
    mesh = DeviceMesh.from_group(group, "cpu")
    x = DTensor.from_local(GRID.clone().requires_grad_(), mesh, [Shard(0)])
    (x.softmax(0) + x if with_ops else x).full_tensor().sum().backward()
    references = [weakref.ref(held) for held in (x, x._local_tensor, mesh, group)]
    if with_ops and RELEASE < (2, 13):  # torch 2.11 and 2.12 leak the specs in an OpSchema, and so their mesh
        del references[2:]
    dist.destroy_process_group(group)
    del x, mesh, group
    gc.collect()
    assert dtensor_dispatch.stats().size and [reference() for reference in references] == [None] * len(references)


def test_a_clean_exit_with_plans_and_graphs_alive():
    code = """
        import dtensor_dispatch
        dtensor_dispatch.enable(strict=True)
        graph = x.requires_grad_().exp().full_tensor()
        assert dtensor_dispatch.stats().size
    """
    assert "Exception ignored" not in run_code(FAKE_MESH, code).stderr


@pytest.fixture
def small_cache():
    limit = dtensor_dispatch.stats().limit
    dtensor_dispatch.set_cache_limit(20)
    yield
    dtensor_dispatch.set_cache_limit(limit)


def test_the_cache_is_bounded_and_keeps_what_is_in_use(line, small_cache):
    busy = put(GRID, line, Shard(0))
    busy.neg()
    for rows in range(2, 200):
        assert DTensor.from_local(torch.ones(rows), line, [Shard(0)]).exp().shape == (2 * rows,)
        before = dtensor_dispatch.stats()
        busy.neg()
        after = dtensor_dispatch.stats()
        assert (after.misses, after.resized) == (before.misses, before.resized) and max(after.size, after.specs) <= 20
    assert after.evictions > 300 and after.limit == 20


@pytest.mark.parametrize("limit", [0, -5, 2.5, "many", None, True])
def test_a_bad_limit_changes_nothing(limit):
    before = dtensor_dispatch.stats().limit
    with pytest.raises((TypeError, ValueError), match="cache limit"):
        dtensor_dispatch.set_cache_limit(limit)
    assert dtensor_dispatch.stats().limit == before


def test_misses_leave_torchs_caches_alone(square):
    def sizes():
        cached = (DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding, _redistribute._gen_transform_infos)
        return [f.cache_info().currsize for f in cached], len(_redistribute._planner_cache), len(FakeTensorMode.cache)

    before = sizes()
    with replayed(misses=None):
        for rows in range(40, 50):
            x = DTensor.from_local(torch.ones(rows, 2), square, [Shard(0), Shard(1)])
            (x.t() @ x).softmax(0).full_tensor(), x.topk(1), x.aminmax()
    assert sizes() == before


def test_threads_share_plans_and_each_can_make_them(line):
    x = put(GRID, line, Shard(0))
    x.neg()
    with replayed(), ThreadPoolExecutor(1) as pool:
        pool.submit(x.neg).result()
    dtensor_dispatch.clear_cache()
    with replayed(misses=1), ThreadPoolExecutor(1) as pool:
        pool.submit(x.neg).result()


def test_ops_stay_right_while_other_threads_switch_and_clear(line, small_cache):
    done = threading.Event()

    def compute(seed):
        for rows in range(2 + seed, 60):
            local = torch.full((rows, 2), 1.0 * seed, requires_grad=True)
            x = DTensor.from_local(local, line, [Shard(0)])
            result = torch._foreach_mul([x * x, x], 3)[0].t()
            result.to_local().sum().backward()
            assert result.shape == (2, 2 * rows) and torch.equal(local.grad, 6 * local)

    def meddle(*actions):
        while not done.wait(0.02):
            for action in actions:
                action()

    with ThreadPoolExecutor(6) as pool:
        meddlers = [
            pool.submit(meddle, dtensor_dispatch.clear_cache, dtensor_dispatch.stats),
            pool.submit(meddle, dtensor_dispatch.disable, dtensor_dispatch.enable),
        ]
        try:
            list(pool.map(compute, range(4)))
        finally:
            done.set()
    for meddler in meddlers:
        meddler.result()
    dtensor_dispatch.disable()
    assert dtensor_dispatch.stats().hits
