"""Comparing composite ops and layers with stock. Their autograd graphs are shorter, so those are left out."""

import sys
import traceback

import torch

import dtensor_dispatch
from dtensor_dispatch._report.stats import all_counters
from support.dtensors import collectives, describe, first_difference, on_stock

COMPOSITE_OPS = {f"aten.{name}.default" for name in ("linear", "matmul", "layer_norm", "rms_norm")}
NODE = "CompositeBackward"
# The first call records the forward, the second the backward, and the third replays both.
TIMES = 3


def without_graph(facts):
    if isinstance(facts, list):
        return [without_graph(item) for item in facts]
    return facts | {"autograd": facts["autograd"][0]} if isinstance(facts, dict) else facts


def result_of(run, values=True):
    """What `run` returns or the class of what it raises, and its collectives."""
    with collectives() as issued:
        try:
            result = run()
        except Exception as error:
            return type(error), issued
    return without_graph(describe(result, values)), issued


def same_as_stock(run, values=True, note=None):
    """Assert that each call does what stock does. Return the class of its exception, or None.

    The counts are left as the last call made them.
    """
    with on_stock():
        expected = result_of(run, values)
    for time in range(TIMES):
        dtensor_dispatch.reset_stats()
        got = result_of(run, values)
        assert got == expected, f"{note}, call {time}: {first_difference(got, expected)}"
    return expected[0] if isinstance(expected[0], type) and issubclass(expected[0], Exception) else None


def assert_same_as_stock(run, values=True, note=None):
    if same_as_stock(run, values, note):
        run()  # for its traceback
        raise AssertionError(f"{note}: both sides raised")


def hits():
    """By name, since the counts were last reset."""
    return {one.name: one.hits for one in all_counters() if one.hits}


def reasons_taken_apart():
    return " / ".join(sorted({reason for _, reason in dtensor_dispatch.stats().taken_apart}))


def assert_all_whole():
    stats = dtensor_dispatch.stats()
    assert stats.hits and not (stats.misses or stats.fallbacks or stats.taken_apart), stats


def node_names(tensor):
    """Of the graph behind a tensor, without its leaves."""
    pending, seen = [tensor.grad_fn], []
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node.name() != "torch::autograd::AccumulateGrad":
            seen.append(node)
            pending += [following for following, _ in node.next_functions]
    return [node.name() for node in seen]


def numbers(*shape, seed=0):
    """The same on every rank and at every call."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def python_calls(run):
    """The names of the Python functions that `run` calls on this thread, other than those of a fake process group."""
    names = []

    def note(frame, event, _):
        files = [caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)]
        if event == "call" and not any(file.endswith("_backends/fake.py") for file in files):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
    return names[1:]
