"""transformers' Llama 3 8B, as one of eight tensor-parallel ranks runs its layers on a GPU."""

import itertools
from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import DynamicCache, LlamaConfig, LlamaModel

from by_hand import all_reduce, follow, keep
from cases import Case, Work

LAYERS, WIDTH, HEAD_WIDTH, HEADS, KEY_HEADS, FEED_FORWARD = 32, 4096, 128, 32, 8, 14336
TRAINING_LENGTHS = (512, 2048, 8192)
CONTEXT = 1024  # the tokens before the one that is decoded
COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
ROWS = ("self_attn.o_proj", "mlp.down_proj")


def empty_model(share: int) -> nn.Module:
    config = LlamaConfig(
        num_hidden_layers=LAYERS,
        hidden_size=WIDTH,
        head_dim=HEAD_WIDTH,
        num_attention_heads=HEADS // share,
        num_key_value_heads=KEY_HEADS // share,
        intermediate_size=FEED_FORWARD // share,
        vocab_size=8,  # unused, since the input is activations
    )
    with torch.device("meta"):
        return LlamaModel(config).bfloat16()


def with_dtensor(mesh: DeviceMesh) -> nn.Module:
    plan = dict.fromkeys(COLUMNS, ColwiseParallel()) | dict.fromkeys(ROWS, RowwiseParallel())
    return parallelize_module(empty_model(1), mesh, {f"layers.*.{name}": style for name, style in plan.items()})


def by_hand(mesh: DeviceMesh) -> nn.Module:
    model = empty_model(mesh.size())
    for layer in model.layers:
        for name in ("input_layernorm", "post_attention_layernorm"):
            follow(layer.get_submodule(name), mesh, keep, all_reduce)
        for name in ROWS:
            follow(layer.get_submodule(name), mesh, all_reduce, keep)
    return model


@torch.no_grad()
def filled(model: nn.Module, device: str) -> nn.Module:
    model.to_empty(device=device)
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        (tensor.to_local() if isinstance(tensor, DTensor) else tensor).normal_(std=0.02)
    return model


def activations(model: nn.Module, length: int) -> torch.Tensor:
    return torch.randn(1, length, WIDTH, device=model.device, dtype=model.dtype)


def training(model: nn.Module, length: int) -> Work:
    x, grad = activations(model, length).requires_grad_(), activations(model, length)

    def step() -> None:
        model(inputs_embeds=x, use_cache=False).last_hidden_state.backward(grad)
        model.zero_grad()

    return step


def token(model: nn.Module) -> Work:
    x, cache = activations(model, 1), DynamicCache()

    @torch.no_grad()
    def feed(tokens: torch.Tensor) -> None:
        # By position, since transformers has renamed the cache's keyword.
        model(None, None, None, cache, inputs_embeds=tokens, use_cache=True)

    def decode() -> None:
        feed(x)
        cache.crop(-1)

    feed(activations(model, CONTEXT))
    return decode


def steps(mesh: DeviceMesh) -> Iterator[Case]:
    empty = empty_model(mesh.size()), with_dtensor(mesh), by_hand(mesh)
    models = [filled(model, mesh.device_type) for model in empty]

    def case(name: str, works: list[Work]) -> Case:
        return Case(name, plain=works[0], stock=works[1], by_hand=works[2])

    for length in TRAINING_LENGTHS:
        yield case(f"training step, {length:,} tokens", [training(model, length) for model in models])
    yield case("one token", [token(model) for model in models])
