"""No exception is lost, or blamed on the wrong party."""

import gc
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    _decompositions,
    _redistribute,
    _sharding_prop,
    _utils,
)

import dtensor_dispatch
from dtensor_dispatch._engine.boundary import calls as boundary_calls
from dtensor_dispatch._engine.collectives import redistribute
from dtensor_dispatch._engine.ops import propagation
from dtensor_dispatch._patching.patches import Patches
from support.dtensors import GRID, declined, put, replayed


@pytest.fixture(autouse=True)
def empty_cache():
    dtensor_dispatch.clear_cache()
    yield
    dtensor_dispatch.disable()


def test_a_collection_runs_no_python_of_ours(fake_world):
    """In a callback, a signal's handler could run, and Python would print its exception and carry on."""
    gc.collect()  # what other tests have left
    group = dist.new_group([2, 3])
    mesh = dist.DeviceMesh.from_group(group, "cpu")
    DTensor.from_local(torch.ones(13, 17), mesh, [Shard(0)]).neg()
    dist.destroy_process_group(group)
    files = set()
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.add((frame.f_code.co_filename, frame.f_code.co_name))
    )
    try:
        del mesh
        gc.collect()
        dtensor_dispatch.clear_cache()
        gc.collect()
    finally:
        sys.setprofile(None)
    assert {name for file, name in files if "dtensor_" in file} <= {"clear_cache", "clear_all"}
    assert files


def interrupt_in(monkeypatch, owner, name, error, on_calls=(1,)):
    """Have a signal's handler raise `error` inside these calls of one of torch's functions."""
    original, calls = getattr(owner, name), []

    def handler(*_):
        raise error from OSError("an earlier problem")

    def interrupted(*args, **kwargs):
        calls.append(None)
        if len(calls) in on_calls:
            before = signal.signal(signal.SIGUSR1, handler)
            try:
                signal.raise_signal(signal.SIGUSR1)
            finally:
                signal.signal(signal.SIGUSR1, before)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)


PLANNERS = {
    "op": (_sharding_prop, "_select_min_cost_strategy", lambda x: x.sum(1)),
    "decomposition": (_decompositions.DecompShardingStrategy, "propagate_strategy", lambda x: x.aminmax(dim=1)),
    "redistribution": (
        _redistribute,
        "_gen_transform_infos_non_cached",
        lambda x: x.redistribute(placements=[Replicate()]),
    ),
    "boundary": (_utils, "compute_global_tensor_info", lambda x: DTensor.from_local(GRID[1:], x.device_mesh)),
}


def assert_is_planned(call, x):
    """The attempt that tells an error from an interruption may have left a route, which is then resized."""
    with replayed(misses=None):
        call(x)
    stats = dtensor_dispatch.stats()
    assert stats.misses + stats.resized == 1


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError, NotImplementedError, KeyboardInterrupt])
@pytest.mark.parametrize("planner", PLANNERS)
def test_an_interruption_of_planning_is_raised_and_not_remembered(line, monkeypatch, planner, error):
    owner, name, call = PLANNERS[planner]
    x = put(GRID, line, Shard(0))
    interrupt_in(monkeypatch, owner, name, error("time is up"))
    with pytest.raises(error, match="time is up"):
        call(x)
    assert_is_planned(call, x)


def test_an_interruption_while_torch_rejects_the_call(line, monkeypatch):
    x = put(GRID, line, Shard(0))
    interrupt_in(monkeypatch, _sharding_prop, "detect_fake_mode", TimeoutError("time is up"), on_calls=(2,))
    with pytest.raises(TimeoutError, match="time is up"):
        x.view(5)
    with declined("torch's planning raises"), pytest.raises(RuntimeError, match="propagation failed"):
        x.view(5)


@pytest.mark.parametrize("name", ["__exit__", "dispatch"])
def test_an_interruption_leaves_no_fake_mode_behind(line, name):
    original = getattr(FakeTensorMode, name)

    def interrupted(mode, *args):
        if name == "__exit__" and len(mode.enter_stack) > 1:
            return original(mode, *args)
        mode.in_kernel_invocation = True
        raise KeyboardInterrupt

    x = put(GRID, line, Shard(0))
    with pytest.MonkeyPatch.context() as patcher, pytest.raises(KeyboardInterrupt):
        patcher.setattr(FakeTensorMode, name, interrupted)
        x.neg()
    assert type(torch.ones(1)) is torch.Tensor
    with replayed(misses=2):
        x.neg(), x.sum(1)


def test_an_interrupted_disable_is_off_and_can_be_turned_on(line, monkeypatch):
    before = len(gc.callbacks)
    interrupt_in(monkeypatch, Patches, "undo", KeyboardInterrupt(), on_calls=(2,))
    with pytest.raises(KeyboardInterrupt):
        dtensor_dispatch.disable()
    assert not dtensor_dispatch.is_enabled() and dtensor_dispatch.enable() and len(gc.callbacks) == before
    with replayed(misses=None):
        put(GRID, line, Shard(0)).neg()


@pytest.mark.parametrize("call", [3, 20, 50])
def test_an_interrupted_enable_leaves_torch_as_it_was(monkeypatch, call):
    dtensor_dispatch.disable()
    before = dict(vars(DTensor)), dict(vars(_redistribute)), gc.callbacks.copy()
    interrupt_in(monkeypatch, Patches, "on_undo", KeyboardInterrupt(), on_calls=(call,))
    with pytest.raises(KeyboardInterrupt):
        dtensor_dispatch.enable()
    assert not dtensor_dispatch.is_enabled() and (vars(DTensor), vars(_redistribute), gc.callbacks) == before


BUGS = {
    "op": (propagation, "_outputs", lambda x: x.neg()),
    "inside torch's call": (propagation, "_idle_fake_modes", lambda x: x.neg()),
    "redistribution": (redistribute, "Steps", lambda x: x.redistribute(placements=[Replicate()])),
    "boundary": (boundary_calls, "_cast", lambda x: x.redistribute(placements=[Replicate()])),
}


@pytest.mark.parametrize("place", BUGS)
def test_a_bug_of_ours_is_named_as_one_and_raised_under_verify(line, place):
    module, name, call = BUGS[place]
    x = put(GRID, line, Partial())
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(module, name, None)
        with declined("a bug in dtensor-dispatch"):
            assert call(x).shape == GRID.shape
        dtensor_dispatch.enable(verify=True)
        with pytest.raises((TypeError, AttributeError), match="NoneType"):
            call(x)
    assert_is_planned(call, x)
