import itertools

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import dtensor_dispatch
from dtensor_dispatch._engine import planner, specs
from dtensor_dispatch._engine.boundary import calls
from dtensor_dispatch._engine.collectives import redistribute
from dtensor_dispatch._engine.records import Program
from support.dtensors import GRID, collectives, layouts, put, replayed


@pytest.fixture(autouse=True)
def empty_cache():
    dtensor_dispatch.clear_cache()
    yield
    dtensor_dispatch.disable()


def test_good_plans_pass_and_nothing_runs_twice(line):
    dtensor_dispatch.enable(verify=True)
    with replayed(misses=None):
        for rows in (4, 4, 8):
            local = torch.ones(rows, 3, requires_grad=True)
            with collectives() as issued:
                x = DTensor.from_local(local, line, [Shard(0)])
                (x * rows).softmax(0).to_local().sum().backward()
                counter = x.detach().clone()
                torch._foreach_add_([counter.add_(1)], 1)
            assert counter.to_local().eq(3).all() and len(issued) == 1


def test_a_planted_plan_is_caught_before_it_runs(line, monkeypatch):
    x, ask_torch = put(GRID, line, Shard(0)), planner.ask_torch

    def wrong(call, *_):
        plan, _ = ask_torch(call)
        return plan._replace(outputs=(specs.identify(put(GRID, line, Partial())._spec),)), False

    with monkeypatch.context() as patch:
        patch.setattr(planner, "ask_torch", wrong)
        assert x.neg().placements == (Partial(),)
    dtensor_dispatch.enable(verify=True)
    with pytest.raises(dtensor_dispatch.PlanMismatch, match=r"(?s)aten.neg.*plan: .*Partial.*torch: .*Shard"):
        x.neg()


def test_a_planted_redistribution_is_caught(line, monkeypatch):
    x, plan = put(GRID, line, Partial()), redistribute.plan
    with monkeypatch.context() as patch:
        patch.setattr(planner, "plan_redistribute", lambda *args: (plan(*args)[0]._replace(steps=Program()), True))
        x.redistribute(line, [Replicate()])
    dtensor_dispatch.enable(verify=True)
    with pytest.raises(dtensor_dispatch.PlanMismatch, match=r"(?s)steps.*plan: .*instructions=\(\).*all_reduce"):
        x.redistribute(line, [Replicate()])


def test_each_plan_is_checked_once(square):
    dtensor_dispatch.enable(verify=True)
    weight = put(GRID, square, Replicate(), Shard(0)).requires_grad_()

    def step(rows):
        dtensor_dispatch.reset_stats()
        x = DTensor.from_local(torch.ones(rows, 4, requires_grad=True), square, [Shard(0), Replicate()])
        torch.nn.functional.linear(x, weight).softmax(1).full_tensor().sum().backward()
        return dtensor_dispatch.stats().verified

    first, *_, warm = [step(2) for _ in range(4)]
    assert first > 5 and warm == 0 and dtensor_dispatch.stats().hits and step(6) > 5


def test_steps_that_we_would_plan_again_are_held_against_torchs_own(line, monkeypatch):
    x, steps = put(GRID, line, Partial()), redistribute._steps
    monkeypatch.setattr(redistribute, "_steps", lambda *args: (steps(*args)[0], Program()))
    dtensor_dispatch.enable(verify=True)
    with collectives() as issued, pytest.raises(dtensor_dispatch.PlanMismatch, match=r"(?s)plan:  \[\].*all_reduce"):
        x.redistribute(line, [Replicate()])
    assert not issued


def test_a_backward_is_held_against_torchs_own(line, monkeypatch):
    x = put(GRID, line, Partial()).requires_grad_()
    monkeypatch.setattr(calls, "_is_reduced", lambda placement: False)
    dtensor_dispatch.enable(verify=True)
    whole = x.redistribute(line, [Replicate()])
    with pytest.raises(dtensor_dispatch.PlanMismatch, match=r"(?s)backward.*plan: .*Partial.*torch: .*Replicate"):
        whole.sum().backward()


def test_every_pair_of_layouts_passes(square):
    dtensor_dispatch.enable(verify=True)
    with replayed(misses=None):
        for source, target in itertools.product(layouts(square, 2), layouts(square, 2, partial=False)):
            x = put(torch.ones(5, 4), square, *source).requires_grad_()
            x.redistribute(square, target, forward_dtype=torch.float16).to_local().sum().backward()
    assert dtensor_dispatch.stats().verified > 144
