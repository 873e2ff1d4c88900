import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import dtensor_dispatch
from dtensor_dispatch._planning import planner, specs
from dtensor_dispatch._planning.boundary import redistribute
from support.dtensors import GRID, collectives, put, replayed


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
        patch.setattr(redistribute, "plan", lambda *args: (plan(*args)[0]._replace(steps=()), True))
        x.redistribute(line, [Replicate()])
    dtensor_dispatch.enable(verify=True)
    with pytest.raises(dtensor_dispatch.PlanMismatch, match=r"(?s)steps.*plan:  \(\).*all_reduce"):
        x.redistribute(line, [Replicate()])
