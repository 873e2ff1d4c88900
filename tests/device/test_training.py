"""Composite ops, layers and whole training steps."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from llama import Llama, sequence_parallel, tensor_parallel
from support.devices import on_device
from support.dtensors import put
from support.subclasses import Scaled


def make_mlp(device, mesh=None):
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.LayerNorm(8)).to(device.type)
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    return model if mesh is None else parallelize_module(model, mesh, plan, src_data_rank=None)


def step(model, call, x):
    model.zero_grad()
    result = call(x)
    result.float().sin().sum().backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    return result.detach(), gradients


@pytest.mark.parametrize("autocast", [False, True])
@on_device
def test_composite_ops(device, mesh, autocast):
    def run():
        x = put(device.randn(2, 4, 8), mesh, Replicate()).requires_grad_()
        weight, bias = (put(device.randn(*shape), mesh, Shard(0)).requires_grad_() for shape in [(16, 8), (16,)])
        scale = put(device.randn(8), mesh, Replicate()).requires_grad_()
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            hidden = F.linear(F.rms_norm(x, (8,), scale) + F.layer_norm(x, (8,), scale), weight, bias)
            results = hidden @ weight, hidden @ hidden.mT, F.linear(x, weight)
        assert {result.dtype for result in results} == {torch.bfloat16 if autocast else torch.float32}
        total = sum(result.full_tensor().float().sum() for result in results)
        with torch.inference_mode():
            inferred = F.linear(x, weight, bias)
        return results, inferred, torch.autograd.grad(total, (x, weight, bias, scale))

    device.assert_as_stock(run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_device
def test_a_large_rms_norm_beside_a_residual(device, mesh, dtype):
    def run():
        x = put(device.randn(8, 1024, 32, dtype=dtype), mesh, Shard(1)).requires_grad_()
        scale = put(device.randn(32, dtype=dtype), mesh, Replicate()).requires_grad_()
        hidden = x * 2
        total = (F.rms_norm(hidden, (32,), scale) * 2 + hidden * 3).to_local().sum()
        return torch.autograd.grad(total, (x, scale))[1]

    device.assert_as_stock(run)


@pytest.mark.parametrize(("shard", "autocast"), [(tensor_parallel, True), (sequence_parallel, False)])
@on_device
def test_a_llama_under_the_parallel_styles(device, mesh, shard, autocast):
    model = shard(Llama(layers=1).to(device.type), mesh)
    call = torch.autocast(device.type, torch.bfloat16, enabled=autocast)(model)
    for length in (8, 12):
        tokens = torch.randperm(256)[None, :length].to(device.type)  # no repeats, whose gradients race on a GPU
        device.assert_as_stock(functools.partial(step, model, call, tokens))


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
@on_device
def test_checkpointing(device, mesh, kind):
    model, options = make_mlp(device, mesh), {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    call = functools.partial(checkpoint, model, **options)
    under_its_modes = ["_CachedTorchDispatchMode"] if kind == "selective" else []  # which answers the saved ops
    device.assert_as_stock(lambda: step(model, call, device.randn(4, 8).requires_grad_()), under_its_modes)


@pytest.mark.parametrize("variant", ["mixed precision", "tensor parallel", "offload", "columns", "extension", "device"])
@on_device
def test_fsdp(device, mesh, variant):
    ways = min(2, mesh.size()) if variant == "tensor parallel" else 1
    square = init_device_mesh(device.type, (mesh.size() // ways, ways), mesh_dim_names=("dp", "tp"))
    model = make_mlp(device, square["tp"] if variant == "tensor parallel" else None)
    options = {
        "mixed precision": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
        "offload": {"offload_policy": CPUOffloadPolicy(pin_memory=device.is_real)},
        "columns": {"shard_placement_fn": lambda parameter: Shard(parameter.dim() - 1)},
    }
    if variant == "extension":
        model[0].weight = nn.Parameter(Scaled(model[0].weight.detach()))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=square["dp"], **options.get(variant, {}))

    def run():
        x = device.randn(4, 8)
        with torch.device(device.type) if variant == "device" else contextlib.nullcontext():
            result, gradients = step(model, model, x)
        return result, [gradient * 2 for gradient in gradients]

    log = device.assert_as_stock(run)
    if square["dp"].size() > 1:
        assert any(
            "reduce_scatter" in what and thread == "device thread" and stream for what, thread, stream, *_ in log
        )


@pytest.mark.parametrize("kind", ["loop", "foreach", "fused"])
@on_device
def test_optimizers_with_scalars_on_the_host_and_on_the_device(device, mesh, kind):
    def run(rate, capturable):
        shapes = [(8, 4), (5, 3), (8, 4), (7,)]
        parameters = [nn.Parameter(put(device.randn(*shape), mesh, Shard(0))) for shape in shapes]
        options = {"foreach": kind == "foreach", "fused": kind == "fused", "capturable": capturable}
        optimizer, norms = torch.optim.AdamW(parameters, rate, **options), []
        for _ in range(2):
            for parameter in parameters:
                parameter.grad = parameter.detach().sin()
            norms.append(nn.utils.clip_grad_norm_(parameters, 0.5, foreach=kind != "loop"))
            optimizer.step()
        return parameters, norms

    rates = [(0.1, False), (torch.tensor(0.1), kind == "foreach"), (torch.tensor(0.1, device=device.type), True)]
    for rate, capturable in rates:
        device.assert_as_stock(functools.partial(run, rate, capturable))
