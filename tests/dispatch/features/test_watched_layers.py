"""Whoever looks at a layer, or changes it, finds what they would on stock."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
)
from torch.nn.modules import module as modules
from torch.nn.utils import parametrize

from support.dtensors import on_stock, put
from support.fused import (
    assert_all_whole,
    assert_same_as_stock,
    hits,
    numbers,
    python_calls,
    reasons_taken_apart,
)
from support.layers import activations, column, step, styled, warm


def noting(seen, function):
    def noted(*args, **kwargs):
        seen.append([type(arg).__name__ for arg in args])
        return function(*args, **kwargs)

    return noted


@contextlib.contextmanager
def parametrized(layer, seen):
    class Noting(nn.Module):
        forward = staticmethod(noting(seen, lambda weight: weight))

    parametrize.register_parametrization(layer, "weight", Noting(), unsafe=True)
    yield


class FunctionMode(torch.overrides.TorchFunctionMode):
    def __init__(self, seen):
        self.seen = seen

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (noting(self.seen, func) if func is F.linear else func)(*args, **(kwargs or {}))


def hook(seen):
    return noting(seen, lambda *_: None)


def patch(owner, name):
    return lambda layer, seen: mock.patch.object(owner, name, noting(seen, getattr(owner, name)))


ARRIVALS = {
    "hook": lambda layer, seen: layer.register_forward_hook(hook(seen)),
    "first hook": lambda layer, seen: layer.register_forward_hook(hook(seen), prepend=True),
    "pre-hook": lambda layer, seen: layer.register_forward_pre_hook(lambda _, args: hook(seen)(*args)),
    "backward hook": lambda layer, seen: layer.register_full_backward_hook(hook(seen)),
    "backward pre-hook": lambda layer, seen: layer.register_full_backward_pre_hook(hook(seen)),
    "global hook": lambda layer, seen: modules.register_module_forward_hook(hook(seen)),
    "global pre-hook": lambda layer, seen: modules.register_module_forward_pre_hook(hook(seen)),
    "own forward": lambda layer, seen: mock.patch.object(layer, "forward", noting(seen, layer.forward)),
    "own _call_impl": lambda layer, seen: mock.patch.object(layer, "_call_impl", noting(seen, layer._call_impl)),
    "Linear.forward": patch(nn.Linear, "forward"),
    "Module.__call__": patch(nn.Module, "__call__"),
    "Module._call_impl": patch(nn.Module, "_call_impl"),
    "F.linear": patch(F, "linear"),
    "redistribute": patch(DTensor, "redistribute"),
    "to_local": patch(DTensor, "to_local"),
    "from_local": patch(DTensor, "from_local"),
    "parametrization": parametrized,
    "function mode": lambda layer, seen: FunctionMode(seen),
}


@pytest.mark.parametrize("arrival", ARRIVALS)
def test_whoever_comes_to_a_warm_layer_sees_what_they_see_on_stock(line, arrival):
    def observed():
        layer, x, seen = column(line), activations(), []
        warm(layer, x)
        with ARRIVALS[arrival](layer, seen):
            result, _ = step(layer, x)
        return seen, result.tolist()

    with on_stock():
        expected = observed()
    assert observed() == expected and expected[0]
    layer, x = column(line), activations()
    warm(layer, x)
    assert python_calls(lambda: layer(x)) == []


def test_under_the_python_dispatcher_a_layer_waits_as_on_stock(line):
    layer, x = styled(nn.Linear(12, 6), line, RowwiseParallel()), activations()
    warm(layer, x)
    with enable_python_dispatcher():
        assert_same_as_stock(lambda: layer(x))
    assert "tracer" in reasons_taken_apart()


def test_a_hook_that_the_forward_registers_runs_in_the_same_call(line):
    class Registering(nn.Module):
        def forward(self, x):
            self.register_forward_hook(lambda module, args, result: result + args[0].to_local())
            return x

    x = activations()
    assert_same_as_stock(lambda: styled(Registering(), line, SequenceParallel(use_local_output=True))(x))
    assert hits()["SequenceParallel"] == 1


def test_new_parameters_and_options_take_effect(line):
    layer, x = column(line), activations()
    warm(layer, x)
    layer.weight = nn.Parameter(put(numbers(12, 6, seed=5), line, Shard(0)), requires_grad=False)
    layer.bias = nn.Parameter(put(numbers(12), line, Shard(0)))
    assert_same_as_stock(lambda: step(layer, x))
    assert_all_whole()
    style = PrepareModuleInput(input_layouts=Shard(0), desired_input_layouts=Shard(0))
    module = styled(nn.Identity(), line, style)
    assert module(x).placements == (Shard(0),)
    style.input_layouts = style.desired_input_layouts = (Shard(1),)
    assert module(x).placements == (Shard(1),)


def test_the_module_looks_as_it_did(line):
    def looks(layer):
        hooks = [hook.__code__ for hook in (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())]
        return type(layer), type(layer).__call__, sorted(vars(layer)), hooks, list(layer.state_dict()), repr(layer)

    with on_stock():
        expected = looks(column(line))
    layer, x = column(line), activations()
    warm(layer, x)
    twin = copy.deepcopy(layer)
    assert looks(layer) == looks(twin) == expected
    assert python_calls(lambda: twin(x)) == [] and torch.equal(twin(x), layer(x))


def test_dynamo_traces_a_warm_layer_as_on_stock(line):
    def graphs(in_place):
        torch._dynamo.reset()
        layer, x, seen = column(line), activations(), []
        warm(layer, x)
        backend = lambda graph, _: seen.append([node.op for node in graph.graph.nodes]) or graph  # noqa: E731
        if in_place:
            layer.compile(backend=backend)
        (layer if in_place else torch.compile(lambda x: layer(x), backend=backend, fullgraph=True))(x)
        return seen

    for in_place in (False, True):
        with on_stock():
            expected = graphs(in_place)
        assert graphs(in_place) == expected and (expected or in_place)
