"""Captured and compiled graphs."""

import functools
from unittest import mock

import pytest
import torch
import torch._inductor.config
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard

import aot_glue
import dtensor_dispatch
from support.compiled import paths
from support.devices import on_device
from support.dtensors import describe, on_stock, put

from .test_training import make_mlp


@pytest.mark.parametrize("plans", ["warm", "made during capture"])
@pytest.mark.parametrize("sharding", ["tensor parallel", "FSDP2"])
@on_device
def test_a_training_step_in_a_captured_graph(device, mesh, sharding, plans):
    """The second is what torchtitan runs by default: mixed precision, clipping and a fused optimizer."""

    def make_model():
        if sharding == "tensor parallel":
            return make_mlp(device, mesh)[:3]
        model = make_mlp(device)
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        return model

    def train():
        torch.manual_seed(0)
        model, x = make_model(), device.randn(4, 8)
        optimizer = torch.optim.AdamW(model.parameters(), capturable=True, fused=sharding == "FSDP2")

        def step():
            optimizer.zero_grad()
            loss = model(x).float().sin().sum()
            loss.backward()
            if sharding == "FSDP2":
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss.detach()

        def before_capture():
            dtensor_dispatch.reset_stats()
            if plans != "warm":
                dtensor_dispatch.clear_cache()

        replay, losses = device.capture(step, before_capture), []
        for _ in range(3):
            x.copy_(device.randn(4, 8))
            losses.append(replay().item())
        assert len(set(losses)) == 3
        return describe([losses, list(model.parameters())])

    with on_stock():
        expected = train()
    assert train() == expected
    stats = dtensor_dispatch.stats()
    assert stats.hits and not stats.fallbacks and bool(stats.misses) == (plans != "warm"), stats


def block(x, weight, other):
    hidden = (x @ weight).relu()
    return (hidden @ other).sin(), hidden.detach().t()


def assert_compiles_as_stock(device, options, make_inputs, autocast=False):
    """Steps of training and of inference, through `torch.compile` and through aot-glue."""

    def train(compiled, x, *weights):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            result = compiled(x, *weights)[0]
        result.register_hook(lambda _: device.note("backward"))
        gradients = torch.autograd.grad(result, weights, torch.ones_like(result))
        return [tensor.detach().clone() for tensor in (result, *gradients)]

    @torch.no_grad()
    def infer(compiled, *inputs):
        return [result.clone() for result in compiled(*inputs)]

    @torch._inductor.config.patch(compile_threads=1)  # a pool of compilers takes longer to start than these graphs
    def observe_steps(compiler):
        torch._dynamo.reset()
        torch.manual_seed(0)
        compiled, (x, *weights) = compiler(block, **options), make_inputs()
        seen, replay = [], torch.cuda.CUDAGraph.replay
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda graph: (device.note("replay"), replay(graph))):
            for run in (train, infer):
                steps = [device.observe(functools.partial(run, compiled, x * turn, *weights)) for turn in range(5)]
                seen += steps[3:]  # by then, a CUDA graph has been warmed up and recorded
        return seen, compiled

    with on_stock():
        expected, _ = observe_steps(torch.compile)
    seen, compiled = observe_steps(aot_glue.compile)
    for number, (ours, stock) in enumerate(zip(seen, expected, strict=True)):
        ours.assert_as(stock, f"in step {number}")
    assert paths(compiled) == ["direct"] * 2, aot_glue.explain(compiled)
    training, inference = ([entry[:2] for entry in seen[index].log] for index in (0, -1))
    assert ("backward", "device thread") in training
    if options.get("mode") == "reduce-overhead":
        assert {("replay", "caller"), ("replay", "device thread")} <= set(training) and (
            "replay",
            "caller",
        ) in inference


@pytest.mark.parametrize("autocast", [False, True])
@on_device
def test_aot_glue_on_plain_tensors(device, compile_options, autocast):
    def make_inputs():
        return device.randn(8, 16), *(torch.nn.Parameter(device.randn(16, 16)) for _ in range(2))

    assert_compiles_as_stock(device, compile_options, make_inputs, autocast)


@on_device
def test_aot_glue_on_dtensors(device, mesh, compile_options):
    def make_inputs():
        weights = (torch.nn.Parameter(put(device.randn(16, 16), mesh, Shard(dim))) for dim in (1, 0))
        return put(device.randn(8, 16), mesh, Replicate()), *weights

    if not device.can_capture:
        compile_options.pop("mode", None)
    assert_compiles_as_stock(device, compile_options, make_inputs)
