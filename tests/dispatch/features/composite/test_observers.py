"""Whoever could see inside a composite op sees what they would on stock."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor._utils import ExplicitRedistributionContext
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor_dispatch._report.stats import all_counters
from support.composite import (
    column_parallel,
    replicated,
    warm,
)
from support.dtensors import on_stock, put
from support.fused import (
    NODE,
    assert_same_as_stock,
    hits,
    node_names,
    numbers,
    reasons_taken_apart,
)

aten = torch.ops.aten


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((str(func), [tuple(arg.shape) for arg in args if isinstance(arg, DTensor)]))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def dispatch_mode():
    with Watching() as mode:
        yield mode.seen


@contextlib.contextmanager
def profiler():
    seen = []
    with torch.profiler.profile() as profile:
        yield seen
    seen += [event.name for event in profile.events() if event.name in ("aten::mm", "aten::linear", "aten::matmul")]


@contextlib.contextmanager
def saved_tensor_hooks():
    seen = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append((type(x), x.shape)) or x, lambda x: x):
        yield seen


@contextlib.contextmanager
def custom_handler():
    seen, handlers = [], DTensor._op_dispatcher._custom_op_handlers

    def handle(op, args, kwargs):
        seen.append([arg.shape for arg in args])
        del handlers[op]
        try:
            return op(*args)
        finally:
            handlers[op] = handle

    handlers[aten.mm.default] = handle
    try:
        yield seen
    finally:
        del handlers[aten.mm.default]


@contextlib.contextmanager
def autograd_kernel():
    seen, stock = [], torch.library.get_kernel(aten.mm.default, "AutogradCPU")

    def kernel(keys, left, right):
        seen.append((left.shape, right.shape))
        return stock.call_boxed(keys, left, right)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm", kernel, "AutogradCPU", with_keyset=True)
        yield seen


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("observer", [dispatch_mode, profiler, saved_tensor_hooks, custom_handler, autograd_kernel])
@pytest.mark.parametrize("arrives", ["before the forward", "before the backward"])
def test_an_observer_that_comes_late_sees_what_it_sees_on_stock(line, observer, arrives):
    x, w = column_parallel(line)
    grad = put(numbers(2, 4, 4), line, Shard(2))

    def observed():
        result = F.linear(x, w) if arrives == "before the backward" else None
        with observer() as seen:
            torch.autograd.grad(F.linear(x, w) if result is None else result, (x, w), grad)
        return seen

    with on_stock():
        observed()  # which plans, with ops on fake tensors
        expected = observed()
    warm(lambda: torch.autograd.grad(F.linear(x, w), (x, w), grad))
    assert node_names(F.linear(x, w)) == [NODE]
    assert observed() == expected
    if (observer, arrives) != (saved_tensor_hooks, "before the backward"):
        assert expected and reasons_taken_apart()


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")
def test_anomaly_mode_names_the_part(line):
    x, w = column_parallel(line)
    warm(lambda: F.linear(x, w))
    with torch.autograd.detect_anomaly(check_nan=False):
        assert "MmBackward0" in node_names(F.linear(x, w))
    assert "anomaly" in reasons_taken_apart()


def test_an_explicit_redistribution_context_still_raises(line):
    x, w = put(numbers(2, 4, 6), line, Partial()), put(numbers(4, 6), line, Partial())
    warm(lambda: F.linear(x, w))
    with ExplicitRedistributionContext(strict=True), pytest.raises(RuntimeError, match="Implicit redistribution"):
        F.linear(x, w)


def test_a_redistribution_inside_is_reported(line):
    x, w = put(numbers(2, 4, 6), line, Partial()), put(numbers(4, 6), line, Partial())
    warm(lambda: F.linear(x, w))
    F.linear(x, w)
    counters = {one.name: one for one in all_counters()}
    assert hits() == {"aten.linear.default": 1} and sum(counters["aten.mm.default"].redistributions.values()) >= 1


def test_hooks_on_the_inputs_run_in_stocks_order(line):
    for shapes in [((2, 4, 6), (4, 6)), ((2, 4, 6), (4, 6), (4,)), ((4, 6), (4, 6), (4,))]:
        inputs, order = replicated(line, shapes), []
        for index, x in enumerate(inputs):
            x.register_post_accumulate_grad_hook(lambda _, index=index, order=order: order.append(index))

        def run(inputs=inputs, order=order):
            order.clear()
            F.linear(*inputs).sum().backward()
            return list(order)

        assert_same_as_stock(run, note=shapes)
        assert "composite backward" in hits()
