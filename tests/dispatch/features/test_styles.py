"""Modules under torch's parallel styles, which run with no Python hook and no wrapper inside."""

import contextlib
import copy
import io
import json
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.modules import module as modules
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import dtensor_dispatch
from dtensor_dispatch._features import styles
from support.dtensors import RELEASE, on_stock, put
from support.fused import (
    NODE,
    TIMES,
    assert_all_whole,
    assert_same_as_stock,
    hits,
    node_names,
    numbers,
    python_calls,
    reasons_taken_apart,
    same_as_stock,
)
from support.ranks import on_ranks

R = Replicate()


def styled(module, mesh, style):
    for index, parameter in enumerate(module.parameters()):
        parameter.data = numbers(*parameter.shape, seed=index)
    return parallelize_module(module, mesh, style, src_data_rank=None)


def column(mesh, bias=False, **options):
    return styled(nn.Linear(6, 12, bias=bias), mesh, ColwiseParallel(**options))


def step(module, *args, grad=None, **kwargs):
    result = module(*args, **kwargs)
    first = result[0] if isinstance(result, tuple) else result
    wanted = [x for x in (*args, *kwargs.values(), *module.parameters()) if getattr(x, "requires_grad", False)]
    if not first.requires_grad:
        return result, None
    return result, torch.autograd.grad(first, wanted, first.detach() * 2 if grad is None else grad, allow_unused=True)


def warm(module, x):
    for _ in range(TIMES):
        step(module, x)
    dtensor_dispatch.reset_stats()


def activations():
    return numbers(2, 6, 6).requires_grad_()


class Pair(nn.Module):
    def forward(self, x, scale=None, *, shift=None):
        return x * 2 if shift is None else x + shift, scale


def test_every_function_of_this_torch_is_recognised():
    assert len({role for _, role, _ in styles.known_code()}) == 14


@pytest.mark.parametrize("parallelised", ["before enable", "after enable"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("style", "width"), [(ColwiseParallel, 6), (RowwiseParallel, 3)])
def test_a_linear_layer_is_one_hit_with_no_python(line, parallelised, bias, style, width):
    class Defined(nn.Linear):
        pass

    with on_stock() if parallelised == "before enable" else contextlib.nullcontext():
        layer = styled(Defined(6, 12, bias=bias), line, style())
    x = numbers(2, 4, width).requires_grad_()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            if mode is not torch.inference_mode or RELEASE > (2, 12):  # before, stock raises in that mode
                with on_stock():  # in each mode, since torch may choose other collectives, which have no peers here
                    expected = layer(x).tolist()
                assert_same_as_stock(lambda: step(layer, x))
            assert [layer(x).tolist() for _ in range(TIMES)] == [expected] * TIMES
            dtensor_dispatch.reset_stats()
            assert python_calls(lambda: layer(x)) == [] and hits() == {style.__name__: 1}
            assert_all_whole()
    assert node_names(layer(x)) == [NODE, "_FromTorchTensorBackward"]


@on_ranks((2,), (3,))
def test_random_linear_layers_match_stock(mesh):
    dtensor_dispatch.enable(strict=True)
    chance, compared, whole = random.Random(mesh.size()), 0, 0
    for case in range(90):
        shape = chance.choice([(6, 6), (6, 6, 6), (1, 5, 6), (2, 3, 2, 6)])
        choices = [R, Shard(0), Shard(-1), Shard(1), Partial()]
        given, wanted = chance.choice([None, *choices]), chance.choice([None, None, *choices[:4]])
        kind, as_local = chance.choice([ColwiseParallel, RowwiseParallel]), chance.random() < 0.6
        style = kind(input_layouts=given, output_layouts=wanted, use_local_output=as_local)
        layer = styled(nn.Linear(6, chance.choice([6, 7]), bias=chance.random() < 0.5), mesh, style)
        for parameter in layer.parameters():
            parameter.requires_grad_(chance.random() < 0.8)
        placement = style.input_layouts[0]
        placement = Shard(placement.dim % len(shape)) if placement.is_shard() else placement
        x = put(numbers(*shape, seed=case), mesh, placement)
        if chance.random() < 0.6 and (not placement.is_shard() or shape[placement.dim] % mesh.size() == 0):
            x = x.to_local()
            x = x.mT.contiguous().mT if chance.random() < 0.3 else x
        x = x.detach().requires_grad_(chance.random() < 0.8)
        layout = chance.choice([R, Shard(0), Shard(len(shape) - 1), Partial()])
        grad = None if as_local else put(numbers(*shape[:-1], layer.out_features), mesh, layout)
        autocast, checkpointed, hooked = (chance.random() < 0.12 for _ in range(3))
        if hooked:
            layer.register_forward_hook(lambda module, args, result: result * 2)
        if checkpointed:
            inner, layer = layer, nn.Sequential(layer)
            reentrant = chance.random() < 0.5 and not any(p.requires_grad for p in (x, *layer.parameters()))
            layer.forward = lambda x, inner=inner, flag=reentrant: checkpoint(inner, x, use_reentrant=flag)

        def run(layer=layer, x=x, grad=grad, autocast=autocast):
            with torch.autocast("cpu", enabled=autocast):
                return step(layer, x, grad=grad)

        compared += same_as_stock(run, note=(case, style, x)) is None
        whole += "composite backward" in hits() and not reasons_taken_apart()
    assert compared > 60 and whole > 25, (compared, whole)


@on_ranks(2)
def test_the_other_styles_match_stock_with_each_option(mesh):
    dtensor_dispatch.enable(strict=True)
    x, sharded = activations(), put(numbers(2, 6, 6), mesh, Shard(2)).requires_grad_()
    inputs = {"input_layouts": (Shard(1), None), "desired_input_layouts": (R, None)}
    keywords = {"input_kwarg_layouts": {"shift": Shard(1)}, "desired_input_kwarg_layouts": {"shift": R}}
    outputs = {"output_layouts": (Partial(), None), "desired_output_layouts": (Shard(0), None)}
    tokens = torch.arange(8).view(2, 4)
    calls = [(nn.Embedding(8, 6), ColwiseParallel(output_layouts=R), (tokens,), {})]
    for local in (False, True):
        both = PrepareModuleInputOutput(**inputs, **outputs, use_local_input=local, use_local_output=not local)
        alone = PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=R, use_local_output=local)
        calls += [
            (nn.LayerNorm(6), SequenceParallel(use_local_output=local), (x,), {}),
            (nn.RMSNorm(6), SequenceParallel(sequence_dim=0, use_local_output=local), (sharded,), {}),
            (Pair(), PrepareModuleInput(**inputs, use_local_output=local), (x, 3), {}),
            (Pair(), PrepareModuleInput(**inputs, use_local_output=local), (sharded, None), {}),
            (Pair(), PrepareModuleInput(**inputs, **keywords, use_local_output=local), (x, 3), {"shift": x}),
            (Pair(), PrepareModuleOutput(**outputs, use_local_output=local), (x, 3), {}),
            (Pair(), both, (x, 3), {}),
            (nn.Linear(6, 6), alone, (x,), {}),
        ]
    for module, style, args, kwargs in calls:
        layer = styled(module, mesh, style)
        assert_same_as_stock(lambda: step(layer, *args, **kwargs), note=style)  # noqa: B023
        called = python_calls(lambda: layer(*args, **kwargs))  # noqa: B023
        assert not [name for name in called if name.startswith(("_prepare", "_call_impl"))], (style, called)


@on_ranks(2)
def test_an_async_result_stays_async_and_feeds_the_next_layer(mesh):
    dtensor_dispatch.enable(strict=True)
    row = styled(nn.Linear(12, 6), mesh, RowwiseParallel())
    model = nn.Sequential(column(mesh), row, column(mesh, bias=True), copy.deepcopy(row))
    x = activations()
    assert_same_as_stock(lambda: step(model, x))
    result = model(x)
    assert type(result).__name__ == "AsyncCollectiveTensor" and not result.completed
    assert node_names(result).count(NODE) == 4


@on_ranks(2)
def test_the_hook_of_a_weight_runs_before_the_inputs_all_reduce(mesh):
    dtensor_dispatch.enable(strict=True)
    layer, x = column(mesh), activations()
    layer.weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.full_tensor() is None or None)

    def run():
        layer.zero_grad()
        layer(x).sum().backward()
        return layer.weight.grad

    assert_same_as_stock(run)
    assert "composite backward" in hits()


def test_a_split_or_second_order_backward_has_stocks_collectives(line):
    row = styled(nn.Linear(12, 6), line, RowwiseParallel(output_layouts=Shard(1)))
    model, x = nn.Sequential(column(line, input_layouts=Shard(1)), nn.GELU(), row), activations()

    def split():  # as the zero-bubble schedules of a pipeline do
        x.grad = None
        model.zero_grad()
        _, groups = stage_backward_input([model(x).sum()], None, [x], model.parameters())
        stage_backward_weight(model.parameters(), groups)
        return [parameter.grad for parameter in model.parameters()]

    for run in (split, lambda: torch.autograd.functional.hvp(lambda x: model(x).square().sum(), x, x)):
        assert_same_as_stock(run, values=False)
        assert hits()["RowwiseParallel"] == 1


def test_a_double_backward_and_compiled_autograd_go_through_a_layer(line):
    layer, x = column(line, bias=True), activations()

    def twice():
        (first,) = torch.autograd.grad(layer(x).square().sum(), layer.weight, create_graph=True)
        return torch.autograd.grad(first.to_local().square().sum(), (x, layer.weight))

    def compiled():
        loss = layer(x).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            return [grad.detach() for grad in torch.autograd.grad(loss, (layer.weight, layer.bias))]

    # On torch 2.11 the backward of to_local is not differentiable.
    for run in (twice, compiled) if RELEASE > (2, 11) else (compiled,):
        assert_same_as_stock(run)
        assert hits()["ColwiseParallel"] == 1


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


def test_bad_input_raises_as_on_stock_and_before_any_collective(line):
    layer, x = column(line, output_layouts=R), activations()
    warm(layer, x)
    calls = [lambda: layer(), lambda: layer(input=x), lambda: layer(x, extra=1), lambda: layer(3), lambda: layer(None)]
    calls += [lambda: layer(x[..., :5]), lambda: layer(x.double())]
    prepared = styled(Pair(), line, PrepareModuleInput(input_layouts=Shard(0), desired_input_layouts=R))
    norm = styled(nn.LayerNorm(6), line, SequenceParallel())
    calls += [lambda: prepared(x, 1), lambda: prepared("x"), lambda: norm([x])]
    assert all(same_as_stock(call, note=index) for index, call in enumerate(calls))


def test_writing_to_a_local_result_raises_as_on_stock(line):
    layer, x = column(line), activations()
    assert same_as_stock(lambda: layer(x).mul_(2)) is RuntimeError


def test_new_lengths_need_no_plan_from_torch_and_verify_passes(line):
    layer = column(line)
    with dtensor_dispatch.enabled(verify=True):
        warm(layer, numbers(2, 10, 6).detach())
        for _ in range(TIMES):
            step(layer, numbers(2, 14, 6))
        assert_all_whole()


def test_the_report_says_why_a_layer_was_taken_apart(line):
    layer, x = column(line), activations()
    warm(layer, x)
    layer.register_forward_hook(lambda *_: None)
    layer(x)
    text, facts = io.StringIO(), io.StringIO()
    dtensor_dispatch.report(file=text, rank=None)
    dtensor_dispatch.report(json=True, file=facts, rank=None)
    row = {"op": "ColwiseParallel", "reason": "the module has other hooks", "count": 1}
    assert json.loads(facts.getvalue())["taken_apart"] == [row]
    assert "ColwiseParallel: the module has other hooks" in text.getvalue()
    assert hits()["aten.linear.default"] == 1 and not dtensor_dispatch.stats().fallbacks
