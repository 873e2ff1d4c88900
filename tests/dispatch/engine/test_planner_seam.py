"""What passes between native code and Python."""

import ast
import builtins
import functools
import re
import sys

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard

import dtensor_dispatch
from dtensor_dispatch._build import sources
from dtensor_dispatch._engine.features import OPS
from dtensor_dispatch._runtime.switch import state
from support.dtensors import GRID, UNPLANNED, counts, put, unplanned

STUB = {
    node.name: node for node in ast.parse((sources.NATIVE / "_native.pyi").read_text()).body if hasattr(node, "name")
}


@pytest.fixture(autouse=True)
def empty_cache():
    dtensor_dispatch.clear_cache()


@pytest.mark.parametrize("name", STUB)
def test_the_stub_has_every_member_of_a_class_and_no_other(line, name):
    unplanned(put(GRID, line, Shard(0)))
    [counters] = [one for one in state.native.all_counters() if one.fallbacks]
    put(GRID, line, Shard(0)).full_tensor()
    sent = next(iter(state.native.all_traffic()[0].values()))
    instance = {"Counters": counters, "Cost": counters.costs[UNPLANNED[1]], "Watch": OPS.watch, "Sent": sent}[name]
    methods = {node.name for node in STUB[name].body if isinstance(node, ast.FunctionDef)}
    attributes = {node.target.id: node.annotation for node in STUB[name].body if isinstance(node, ast.AnnAssign)}

    assert type(instance).__name__ == name
    assert {*methods, *attributes} == {member for member in dir(instance) if not member.startswith("__")}
    for attribute, annotation in attributes.items():
        kind = re.match(r"\w+", ast.unparse(annotation))[0]
        assert isinstance(getattr(instance, attribute), getattr(builtins, kind))


def calls_from_native_code(call):
    """The Python functions that `call`, a built-in, runs directly."""
    here, names = sys._getframe(), []

    def note(frame, event, _):
        if event == "call" and frame.f_back is here:
            timed = frame.f_locals.get("method")  # the planner's methods are behind a timer
            names.append(timed.__name__ if timed else frame.f_code.co_name)

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


def test_a_miss_is_one_call_into_the_planner(line):
    put(GRID.double(), line, Shard(0)).sum(1)
    x = put(GRID, line, Shard(0))
    x.neg()
    counts()
    assert calls_from_native_code(functools.partial(x.sum, 1)) == ["plan_op"] and counts() == (0, 1, 0)
    assert calls_from_native_code(functools.partial(x.sum, 1)) == [] and counts() == (1, 0, 0)
    wrap = functools.partial(DTensor.from_local, GRID, line, [Shard(1)])
    assert calls_from_native_code(wrap) == ["plan_boundary"] and counts() == (0, 1, 0)


def test_a_hit_on_a_composite_runs_no_python(line):
    with torch.inference_mode():
        x = put(GRID, line, Shard(0))
        call = functools.partial(torch.chunk, x, 2, 1)
        call()
        assert calls_from_native_code(call) == []


def test_the_shape_class_that_has_gone_unused_for_longest_is_dropped(line):
    def at_a_new_size(dim, rows):
        x = DTensor.from_local(torch.ones(rows, *[1] * dim), line, [Shard(0)])
        counts()
        x.neg()
        return "hit" if counts() == (1, 0, 0) else "miss"

    limit = dtensor_dispatch.stats().limit
    dtensor_dispatch.set_cache_limit(8)
    try:
        at_a_new_size(0, 2), at_a_new_size(1, 2)
        for dim in range(2, 14):
            assert (at_a_new_size(dim, 2), at_a_new_size(0, 2 * dim)) == ("miss", "hit")
        assert at_a_new_size(1, 4) == "miss"
    finally:
        dtensor_dispatch.set_cache_limit(limit)


def test_shape_classes_whose_arguments_hash_alike_are_both_kept(line):
    assert hash(-1) == hash(-2)
    for rows in (6, 10):
        x = DTensor.from_local(torch.ones(rows, 3, 5), line, [Shard(0)])
        counts()
        shapes = x.sum(-1).shape, x.sum(-2).shape
    assert counts() == (2, 0, 0) and shapes == ((20, 3), (20, 5))
