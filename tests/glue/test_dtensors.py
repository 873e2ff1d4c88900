import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import aot_glue
from support.compiled import TORCH, frames_of, run_lean_backward, run_on, warm
from support.dtensors import GRID, assert_equals_plain, describe, put
from support.ranks import on_ranks


@on_ranks(2)
def test_a_global_size_that_the_graph_baked_in_is_guarded(mesh):
    for compiler in (aot_glue.compile, lambda function, backend: torch.compile(function, backend=aot_glue.backend)):
        torch._dynamo.reset()
        compiled = compiler(lambda x: x / x.shape[0], backend="aot_eager")
        for rows in (12, 12, 11, 12):  # rank 0 has six either way
            assert_equals_plain(compiled(put(torch.ones(rows, 2), mesh, Shard(0))), torch.ones(rows, 2) / rows)


@on_ranks(2)
def test_changing_shapes_compile_once(mesh):
    compiled = warm(lambda x: x * 2, put(torch.ones(6, 5), mesh, Shard(0)), dynamic=True)
    for rows in (8, 14, 14, 20):
        x = put(torch.ones(rows, 5), mesh, Shard(0))
        assert_equals_plain(run_on("direct", lambda: compiled(x)), torch.full((rows, 5), 2.0))  # noqa: B023
    assert counters["stats"]["unique_graphs"] == 1


@on_ranks(2)
def test_an_equal_mesh_over_new_groups_gets_its_own_graph(mesh):
    compiled = aot_glue.compile(lambda x: x.redistribute(placements=[Replicate()]), backend="aot_eager")
    for _ in range(2):
        group = dist.new_group([0, 1])
        assert_equals_plain(compiled(put(GRID, dist.DeviceMesh.from_group(group, "cpu"), Shard(0))), GRID)
        dist.barrier()
        dist.destroy_process_group(group)


_FAILS_BY_CHANCE = pytest.mark.skipif(TORCH < (2, 13), reason="its own partitioner raises now and then")


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=_FAILS_BY_CHANCE)])
@on_ranks(2)
def test_training_matches_torch_compile(mesh, dynamic):
    def step(compiled, grad_placement):
        x, weight = put(GRID, mesh, Shard(0)).requires_grad_(), put(GRID / 9, mesh, Replicate()).requires_grad_()
        product, total = compiled(x, weight)
        seeds = put(GRID, mesh, grad_placement), torch.ones_like(total)
        return product, total, torch.autograd.grad((product, total), (x, weight), seeds)

    ours, theirs = (
        make(lambda x, weight: ((x @ weight).sin(), x.sum()), backend="aot_eager", dynamic=dynamic)
        for make in (aot_glue.compile, torch.compile)
    )
    step(ours, Shard(0))
    for placement in (Shard(0), Shard(0), Replicate(), Shard(1)):
        assert describe(run_on("direct", lambda: step(ours, placement))) == describe(step(theirs, placement))  # noqa: B023


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("waits", [False, True], ids=["plain", "async"])
def test_dtensors_among_plain_tensors(line, dynamic, waits):
    def step(compiled, run=lambda call: call()):
        local, plain = torch.arange(30.0).view(2, 3, 5).requires_grad_(), torch.ones(7, requires_grad=True)
        x = DTensor.from_local(AsyncCollectiveTensor(local) if waits else local, line, [Shard(0)])
        results = compiled(plain, x, plain + 1)
        seeds = [result.detach() for result in results]
        return results, run(lambda: torch.autograd.grad(results, (x, plain), seeds))

    ours, theirs = (
        make(lambda a, x, b: (a * 2, x.sin(), a * b, (x * 3).sum(2)), backend="aot_eager", dynamic=dynamic)
        for make in (aot_glue.compile, torch.compile)
    )
    step(ours), step(ours)
    assert (
        describe(run_on("direct", lambda: step(ours)))
        == describe(step(ours, run_lean_backward))
        == describe(step(theirs))
    )


def test_each_layout_has_its_graph_and_no_spec_is_rebuilt(line, cube):
    compiled = aot_glue.compile(lambda x: x * 2, backend="aot_eager")
    inputs = [put(GRID, mesh, p) for mesh, p in [(line, Replicate()), (line, Partial()), (cube["tp"], Partial())]]
    for x in inputs * 2:
        compiled(x)
    for x in inputs:
        compiled(x)
        result, frames = frames_of(lambda: compiled(x))  # noqa: B023
        # On 2.11 the mesh is no input of the graph, so torch's results are on the equal mesh that it traced.
        assert result.placements == x.placements and result.device_mesh is (x.device_mesh if TORCH > (2, 11) else line)
        assert not [file for file, name in frames if "pytree" in file or name == "__post_init__"]
    assert counters["stats"]["unique_graphs"] == 2


def test_no_spec_is_rebuilt_on_a_cold_or_a_warm_cache(line):
    x = put(GRID, line, Shard(0)).requires_grad_()
    seed = x.detach()
    for tensor in (x, seed) * 2:
        torch._dynamo.reset()
        compiled = aot_glue.compile(lambda x: x * 2)

        def step():
            result = compiled(tensor)  # noqa: B023
            return result.requires_grad and torch.autograd.grad(result, x, seed)

        step(), step(), step()
        assert not {"__post_init__", "runtime_wrapper", "__call__"} & {name for _, name in frames_of(step)[1]}
    assert counters["aot_autograd"]["autograd_cache_hit"] >= 2


def test_a_changed_result_does_not_change_later_ones(line):
    x = put(GRID, line, Replicate())
    compiled = warm(lambda x: x + 1, x)
    for _ in range(3):
        result = compiled(x)
        assert result.placements == (Replicate(),)
        result._spec.placements = (Partial(),)
