"""The boundary under dispatch modes: it is replayed, and a mode is shown exactly what stock shows it."""

import collections
import functools
import gc
import random
import weakref

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import local_map
from torch.utils._debug_mode import DebugMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import dtensor_dispatch
from llama import Llama, sequence_parallel, tensor_parallel
from support.dtensors import GRID, RELEASE, declined, describe, layouts, on_stock, put, replayed
from support.fused import assert_same_as_stock, hits, numbers, python_calls, same_as_stock
from support.ranks import on_ranks

aten, c10d = torch.ops.aten, torch.ops._c10d_functional


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = tree_map_only(torch.Tensor, lambda x: (type(x), x.shape, x.stride(), x.dtype), (args, kwargs or {}))
        self.seen.append(f"{op} {given} {torch.is_grad_enabled()}")
        return op(*args, **(kwargs or {}))


def watched(run):
    with Watching() as mode:
        result = run()
    return result, mode.seen


def replayed_round_trips(mesh, cases, values):
    """Compare random ones with stock under a mode, and return how many were hits all the way."""
    chance, replays = random.Random(mesh.size()), 0
    for case in range(cases):
        shape = chance.choice([(6, 12), (1, 6, 6), (5, 7), (2, 4)])
        source, target = chance.choice(layouts(mesh, len(shape))), chance.choice(layouts(mesh, len(shape), False))
        local = put(numbers(*shape, seed=case), mesh, *source).to_local()
        local = local.mT.contiguous().mT if chance.random() < 0.3 else local
        options = {"async_op": chance.random() < 0.5, "forward_dtype": chance.choice([None, None, torch.float64])}
        context = chance.choice([torch.enable_grad] * 3 + [torch.no_grad] * 2)
        whole = {"shape": torch.Size(shape), "stride": torch.empty(shape).stride()}

        def round_trip(local=local, source=source, target=target, options=options, whole=whole):
            leaf = local.detach().requires_grad_(torch.is_grad_enabled())
            moved = DTensor.from_local(leaf, mesh, source, **whole).redistribute(mesh, target, **options)
            results = [moved.to_local(), moved.full_tensor()]
            return results, leaf.requires_grad and torch.autograd.grad([one.sum() for one in results], leaf)

        with context():
            note = f"{shape} from {source} to {target}, {options}, {context.__name__}"
            if not same_as_stock(functools.partial(watched, round_trip), values, note):
                stats = dtensor_dispatch.stats()
                replays += stats.hits >= 4 and not (stats.misses or stats.fallbacks)
    return replays


def test_a_mode_is_shown_stocks_ops_on_a_miss_and_a_hit(square):
    assert replayed_round_trips(square, 30, values=False) >= 26


@on_ranks(3)
def test_values_under_a_mode_are_stocks(mesh):
    dtensor_dispatch.enable(strict=True)
    assert replayed_round_trips(mesh, 15, values=True) >= 13


@pytest.mark.skipif(RELEASE < (2, 13), reason="stock has no rule for the `detach_` that this comes to")
def test_a_mode_is_shown_stocks_ops_on_a_parameter_under_inference_mode(line):
    local, weight = torch.nn.Parameter(GRID), torch.nn.Parameter(put(GRID, line, Shard(0)))
    calls = weight.full_tensor, lambda: weight.redistribute(line, [Shard(1)]), lambda: DTensor.from_local(local, line)
    for call in calls:
        with torch.inference_mode(), declined("is active: Watching"):
            assert_same_as_stock(functools.partial(watched, call), values=False)


def test_a_hit_under_a_mode_runs_none_of_stocks_python(line):
    x = put(GRID, line, Shard(1))
    with Watching():
        x.full_tensor()
        called = python_calls(x.full_tensor)
    assert "__torch_dispatch__" in called and not {"redistribute_local_tensor", "forward"} & set(called)


@on_ranks(2)
def test_selective_checkpointing_can_save_any_op(mesh):
    dtensor_dispatch.enable(strict=True)
    collectives = [c10d.all_reduce.default, c10d.all_gather_into_tensor.default, c10d.reduce_scatter_tensor.default]
    choices = [[], [aten.mm.default, *collectives], [c10d._wrap_tensor_autograd.default, aten.view.default], None]
    for shard in (tensor_parallel, sequence_parallel):
        model = shard(Llama(layers=1), mesh)
        for saved in choices:

            def step(model=model, saved=saved):
                asked = []

                def policy(context, op, *args, **kwargs):
                    asked.append(str(op))
                    saves = saved is None or op in saved
                    return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

                contexts = functools.partial(create_selective_checkpoint_contexts, policy, True)
                result = checkpoint(model, torch.arange(8)[None], use_reentrant=False, context_fn=contexts)
                return asked, result, torch.autograd.grad(result.sum(), list(model.parameters()))

            assert_same_as_stock(step, note=f"{shard.__name__} saving {saved}")
            of_boundary = [name for name, _ in dtensor_dispatch.stats().fallbacks if "aten." not in name]
            assert hits()["RowwiseParallel"] >= 4 and set(of_boundary) <= {"AsyncCollectiveTensor"}


@pytest.mark.parametrize("between", ["clear_cache", "disable"])
def test_a_recomputation_may_take_another_path_than_its_forward(line, between):
    def block(local):
        whole = DTensor.from_local(local.sin(), line, [Shard(1)]).redistribute(line, [Replicate()], async_op=True)
        return whole.to_local().cos()

    def gradient(interrupt):
        leaf = GRID.clone().requires_grad_()
        contexts = functools.partial(create_selective_checkpoint_contexts, [aten.cat.default, aten.view.default])
        loss = checkpoint(block, leaf, use_reentrant=False, context_fn=contexts).sum()
        interrupt()
        return torch.autograd.grad(loss, leaf)[0]

    expected = gradient(lambda: None)
    with replayed():
        gradient(lambda: None)
    assert torch.equal(gradient(getattr(dtensor_dispatch, between)), expected)


def test_what_a_mode_made_of_one_call_is_not_kept_for_others(line):
    class NeverAsync(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return args[0].clone() if op is c10d._wrap_tensor_autograd.default else op(*args, **(kwargs or {}))

    x = put(GRID, line, Partial())
    with NeverAsync():
        assert type(x.redistribute(line, [Replicate()], async_op=True).to_local()) is torch.Tensor
        with declined("NeverAsync"):
            x.redistribute(line, [Replicate()], async_op=True)
    with Watching():
        assert type(x.redistribute(line, [Replicate()], async_op=True).to_local()) is AsyncCollectiveTensor


def test_torchs_own_modes_report_what_they_do_on_stock(line):
    x = put(GRID, line, Shard(0))

    def counted():
        with CommDebugMode() as mode:
            x.full_tensor()
        return collections.Counter(mode.get_comm_counts())

    def debugged():
        with DebugMode() as mode:
            x.full_tensor()
        return mode.debug_string()

    with on_stock():
        expected = counted(), debugged()
    assert counted() == expected[0] and "redistribute" in expected[1]
    with replayed():
        assert counted() == expected[0]
    with declined("is active: DebugMode"):
        assert debugged() == expected[1]


def test_fake_tensors_stay_on_torchs_path(line):
    with declined("is active: FakeTensorMode"), FakeTensorMode(allow_non_fake_inputs=True):
        made = DTensor.from_local(GRID, line, [Shard(0)])
    assert describe(made, values=False)["local"]["type"] is not torch.Tensor


def test_a_script_keeps_nothing_alive(fake_world):
    mesh, local = init_device_mesh("cpu", (8,)), GRID.clone()
    with Watching() as mode, replayed(misses=None):
        whole = DTensor.from_local(local, mesh, [Shard(1)]).full_tensor()
    references = [weakref.ref(one) for one in (mesh, local, whole, mode)]
    del mesh, local, whole, mode
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_what_one_mode_made_of_a_redistribution_is_not_shown_to_another(line):
    class Unwrapping(Watching):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(op, types, args, kwargs)
            return args[0] if op is c10d._wrap_tensor_autograd.default else result

    def run(kind):
        x = put(GRID, line, Partial())
        with kind() as mode:
            x.redistribute(line, [Replicate()])
        return mode.seen

    with on_stock():
        expected = [run(Watching), run(Unwrapping)]
    dtensor_dispatch.clear_cache()
    assert [run(Watching), run(Unwrapping)] == expected and expected[0] != expected[1]
    with replayed():
        run(Watching)


@pytest.mark.parametrize("result", [lambda x: x.sin(), lambda x: (x.sin(),), lambda x: [x.sin()]])
@pytest.mark.parametrize("given", [Shard(0), Partial(), Replicate()], ids=str)
def test_local_map_shows_a_mode_what_stock_does(line, given, result):
    mapped = local_map(result, [Replicate()], ([Replicate()],), redistribute_inputs=True)
    x = put(GRID, line, given).requires_grad_()

    def run():
        [y] = tree_leaves(mapped(x))
        return y, torch.autograd.grad(y, x, y.detach())

    assert_same_as_stock(lambda: watched(run))
    assert hits()["local_map"] == 1
