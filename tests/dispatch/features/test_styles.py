"""Modules under torch's parallel styles, which run with no Python hook and no wrapper inside."""

import contextlib
import copy
import io
import json
import random

import pytest
import torch
from torch import nn
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
)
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
from support.layers import activations, column, step, styled, warm
from support.ranks import on_ranks

R = Replicate()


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


@dtensor_dispatch.enabled(skip_corrections="lost_graph")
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
