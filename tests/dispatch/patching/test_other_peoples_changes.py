"""What others register or patch, before or after enable(), keeps working."""

import contextlib
import functools
import inspect
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed import _functional_collectives as funcol
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, _api, _dispatch, _redistribute, placement_types
from torch.distributed.tensor.experimental import register_sharding
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing._internal.two_tensor import TwoTensor

import dtensor_dispatch
from support.dtensors import GRID, assert_as_stock, declined, on_stock, put, replayed
from support.ranks import on_ranks


@pytest.fixture(autouse=True)
def left_as_found():
    yield
    dtensor_dispatch.disable()


@pytest.mark.parametrize("kind", [DTensor, AsyncCollectiveTensor])
def test_a_rule_from_register_torch_dispatch(line, kind):
    x = put(GRID, line, Shard(0)) if kind is DTensor else AsyncCollectiveTensor(GRID)
    x.sin()
    with torch.library._scoped_library("aten", "FRAGMENT") as library, declined("register_torch_dispatch"):
        torch.library.register_torch_dispatch("aten::sin", kind, lambda *_: GRID[0], lib=library)
        for switch in (dtensor_dispatch.disable, dtensor_dispatch.enable):
            assert torch.equal(x.sin(), GRID[0])
            switch()
        assert torch.equal(x.sin(), GRID[0])
    with replayed(misses=None):
        assert x.sin().shape == GRID.shape


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("key", ["Autograd", "AutogradCPU"])
@pytest.mark.parametrize("early", [True, False])
@on_ranks(1)
def test_a_kernel_in_place_of_autograds(mesh, key, early):
    library = torch.library.Library("aten", "IMPL")
    steps = [lambda: library.impl("sin", torch.cos, key), lambda: dtensor_dispatch.enable(strict=True)]
    for step in steps if early else reversed(steps):
        step()
    with replayed(misses=None):
        assert torch.equal(put(GRID, mesh, Shard(0)).sin().to_local(), GRID.cos())


PATCHABLE = [
    *[(DTensor, name) for name in ("from_local", "to_local", "redistribute", "full_tensor")],
    *[
        (function, name)
        for function in (_api._FromTorchTensor, _api._ToTorchTensor, _redistribute.Redistribute)
        for name in ("apply", "forward", "backward")
    ],
    *[(module, "redistribute_local_tensor") for module in (_api, _dispatch, _redistribute)],
    (AsyncCollectiveTensor, "trigger_wait"),
]


def count_calls(patcher, owner, name):
    calls, original = [], getattr(owner, name)

    @functools.wraps(original)
    def patch(*args, **kwargs):
        calls.append(name)
        return original(*args, **kwargs)

    is_static = name in ("from_local", "apply", "forward", "backward")
    patcher.setattr(owner, name, staticmethod(patch) if is_static else patch)
    return calls


@pytest.mark.parametrize("early", [True, False], ids=["before enable", "after enable"])
@pytest.mark.parametrize(("owner", "name"), PATCHABLE, ids=lambda value: getattr(value, "__name__", value))
def test_a_patch_is_called_as_often_as_on_stock(line, owner, name, early):
    def run():
        local = GRID.clone().requires_grad_()
        x = DTensor.from_local(local, line, [Shard(0)])
        pending = x.redistribute(line, [Replicate()], async_op=True).to_local()
        (pending * 2 + x.full_tensor() + x.softmax(0).to_local()).sum().backward()
        DTensor.from_local(local, line, [Shard(0)]).backward(put(torch.ones(8, 4), line, Replicate()))

    with on_stock(), pytest.MonkeyPatch.context() as patcher:
        expected = count_calls(patcher, owner, name)
        run()
    run()
    if early:
        dtensor_dispatch.disable()
    with pytest.MonkeyPatch.context() as patcher:
        calls = count_calls(patcher, owner, name)
        for switch in (dtensor_dispatch.enable, dtensor_dispatch.disable) * 2:
            switch()
            calls.clear()
            run()
            assert calls == expected != []
    dtensor_dispatch.enable()
    with replayed(misses=None):
        run()


@on_ranks(1)
def test_a_patch_from_before_the_first_enable_is_gone_once_undone(mesh):
    with pytest.MonkeyPatch.context() as patcher:
        calls = count_calls(patcher, DTensor, "redistribute")
        dtensor_dispatch.enable(strict=True)
        put(GRID, mesh, Shard(0)).full_tensor()
        assert len(calls) == 1
    dtensor_dispatch.disable()
    dtensor_dispatch.enable()
    x = put(GRID, mesh, Shard(0))
    with replayed(misses=None):
        x.full_tensor()
    with pytest.raises(RuntimeError, match="placements is needed"):
        x.redistribute()
    assert len(calls) == 1


BEHIND_REDISTRIBUTE = [
    (placement_types, "shard_dim_alltoall"),
    (placement_types, "pad_tensor"),
    (funcol, "all_reduce"),
    (funcol, "wait_tensor"),
    (funcol, "_maybe_wrap_tensor"),
    (DTensor, "redistribute"),
    (DTensor, "__init__"),
]


@pytest.mark.parametrize("early", [True, False], ids=["before enable", "after enable"])
@pytest.mark.parametrize(("owner", "name"), BEHIND_REDISTRIBUTE, ids=lambda value: getattr(value, "__name__", value))
def test_a_context_manager_as_a_decorator_is_entered(line, owner, name, early):
    entered, uneven, terms = [], put(torch.ones(5, 4), line, Shard(0)), put(GRID, line, Partial())

    @contextlib.contextmanager
    def noting():
        yield entered.append(name)

    def run():
        entered.clear()
        uneven.redistribute(line, [Shard(1)]), terms.redistribute(line, [Replicate()])
        return len(entered)

    run()
    if early:
        dtensor_dispatch.disable()
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(owner, name, noting()(getattr(owner, name)))
        dtensor_dispatch.enable()
        counts = run(), run()
        dtensor_dispatch.disable()
        assert counts == (run(),) * 2 != (0, 0)
    dtensor_dispatch.enable()
    with replayed(misses=None):
        run()


def test_a_decorated_forward_is_not_taken_for_a_decorated_linears(line, monkeypatch):
    class Scaled(torch.nn.Linear):
        @torch.profiler.record_function("scaled")
        def forward(self, x):
            return super().forward(x) * 100

    dtensor_dispatch.disable()
    monkeypatch.setattr(torch.nn.Linear, "forward", torch.profiler.record_function("linear")(torch.nn.Linear.forward))
    layer = parallelize_module(Scaled(4, 4), line, ColwiseParallel(), src_data_rank=None)
    expected = layer(GRID)
    dtensor_dispatch.enable()
    assert all(torch.equal(layer(GRID), expected) for _ in range(3))


def test_a_feature_comes_back_at_the_next_enable_once_a_patch_has_gone(line):
    dtensor_dispatch.disable()
    with pytest.MonkeyPatch.context() as patcher:
        count_calls(patcher, DTensor, "to_local")
        dtensor_dispatch.enable()
    dtensor_dispatch.enable()
    with replayed(misses=None):
        put(GRID, line, Shard(0)).to_local()


def test_disable_leaves_a_later_patch_of_torchs_planning(monkeypatch):
    count_calls(monkeypatch, _redistribute, "get_redistribute_planner")
    patch = _redistribute.get_redistribute_planner
    dtensor_dispatch.disable()
    assert _redistribute.get_redistribute_planner is patch


def test_a_table_of_rules_that_was_taken_before_enable(line):
    dtensor_dispatch.disable()
    propagator, op = DTensor._op_dispatcher.sharding_propagator, torch.ops.aten.tril.default
    tables, x = (propagator.op_strategy_funcs, propagator.op_single_dim_strategy_funcs), put(GRID, line, Replicate())
    before = [dict(table) for table in tables]
    with mock.patch.dict(tables[0]), mock.patch.dict(tables[1]), mock.patch.dict(propagator.op_to_schema_info):
        dtensor_dispatch.enable()
        x.tril()
        tables[1].pop(op, None)
        register_sharding(op)(lambda x: [([Shard(1)], [Shard(1)])])
        with replayed(misses=1):
            x.tril()
    with replayed(misses=1):
        assert x.tril().placements == (Replicate(),)
    dtensor_dispatch.disable()
    assert [propagator.op_strategy_funcs, propagator.op_single_dim_strategy_funcs] == before
    assert {type(table) for table in tables} == {dict}


@pytest.mark.parametrize("name", ["to_local", "full_tensor"])
def test_a_method_that_is_compiled_through_its_class(line, name):
    x = put(GRID, line, Replicate())
    compiled = torch.compile(lambda x: getattr(DTensor, name)(x) + 1, backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), GRID + 1) and f"def {name}(" in inspect.getsource(getattr(DTensor, name))


class Logging(torch.Tensor):
    seen = []  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.seen.append(function)
        return super().__torch_function__(function, types, args, kwargs)


def test_a_local_tensors_torch_function_sees_what_it_sees_on_stock(line):
    def seen():
        x = DTensor.from_local(GRID.as_subclass(Logging), line, [Shard(0)])
        Logging.seen.clear()
        results = x.neg(), x.view(-1), x.softmax(1), x.redistribute(line, [Shard(0)]), x.detach().add_(0)
        return Logging.seen.copy(), [type(result._local_tensor) for result in results]

    with on_stock():
        seen()
        expected = seen()
    with declined("a subclass without ops of its own"):
        assert [seen(), seen()][1] == expected and expected[0]


def test_a_local_wrapper_subclass(line):
    def run():
        x = DTensor.from_local(TwoTensor(GRID, GRID + 1), line, [Shard(0)])
        local = (x * 2).t().to_local()
        return local.a, local.b

    with replayed(misses=None):
        assert_as_stock(run)


def test_fake_local_tensors_outside_their_mode(line):
    with FakeTensorMode():
        x = DTensor.from_local(torch.empty(4, 4), line, [Shard(0)])
    dtensor_dispatch.reset_stats()
    results = x.neg(), x.t(), x.redistribute(line, [Replicate()])
    assert all(type(result._local_tensor) is FakeTensor for result in results)
    stats = dtensor_dispatch.stats()
    assert (stats.hits, stats.misses, sum(stats.fallbacks.values())) == (0, 0, 3)


@pytest.mark.parametrize("made_inside", [True, False])
def test_a_result_on_another_device_says_so_under_inference_mode(line, made_inside):
    with torch.inference_mode(made_inside):
        x = put(GRID, line, Shard(0))
    with torch.inference_mode():
        for _ in range(2):
            with replayed(misses=None):
                moved = x.to("meta"), x.to("meta", torch.float64), x.to(torch.empty((), device="meta").device)
            assert all(y.is_meta and y.device == y.to_local().device == y.untyped_storage().device for y in moved)


@pytest.mark.parametrize("compiled_while_on", [False, True])
@on_ranks(1)
def test_switching_does_not_recompile(mesh, compiled_while_on):
    model = parallelize_module(torch.nn.Sequential(torch.nn.Linear(4, 4)), mesh, {"0": ColwiseParallel()})

    @torch.compile(fullgraph=True, backend="aot_eager")
    def run(local, x):
        again = x.from_local(model(local), mesh, [Partial()]).redistribute(mesh, [Shard(0)])
        return again.to_local() + x.full_tensor()

    if compiled_while_on:
        dtensor_dispatch.enable(strict=True)
    x = put(GRID, mesh, Shard(0))
    expected = run(GRID, x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for switch in (dtensor_dispatch.enable, dtensor_dispatch.disable) * 2:
            switch()
            assert torch.equal(run(GRID, x), expected)
