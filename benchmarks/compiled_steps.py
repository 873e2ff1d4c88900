"""The ways that real models are compiled: an optimizer's step, and each block of a Llama under FSDP2."""

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import aot_glue
import transformers_llama
from cases import Case, Work, sharded

PARAMETERS = 200


def optimizer_step(wrap: Callable[[torch.Tensor], torch.Tensor], compiler: Callable[..., Any]) -> Work:
    parameters = [nn.Parameter(wrap(torch.randn(8, 8))) for _ in range(PARAMETERS)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.AdamW(parameters, foreach=True)

    def step() -> None:
        optimizer.step()

    # Dynamo caches by code object.
    return compiler(types.FunctionType(step.__code__.replace(), globals(), closure=step.__closure__))


def compiled_blocks(mesh: DeviceMesh, compile_in_place: Callable[[nn.Module], None]) -> Work:
    model = transformers_llama.plain()
    for block in model.model.layers:
        compile_in_place(block)
        fully_shard(block, mesh=mesh)
    return transformers_llama.Training(fully_shard(model, mesh=mesh))


def steps(mesh: DeviceMesh) -> Iterator[Case]:
    blocks = (compiled_blocks(mesh, compiler) for compiler in (nn.Module.compile, aot_glue.compile_in_place))
    yield Case("each block of a Llama, FSDP2", transformers_llama.Training(transformers_llama.plain()), *blocks)
    compiled = (optimizer_step(lambda x: sharded(x, mesh), compiler) for compiler in (torch.compile, aot_glue.compile))
    yield Case(f"AdamW, {PARAMETERS} parameters", optimizer_step(torch.clone, lambda step: step), *compiled)
