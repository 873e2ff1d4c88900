"""A small Llama over bytes, and two ways to shard it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

VOCABULARY = 256
HEAD_WIDTH = 16


class SelfAttention(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, inner, bias=False)
        self.key = nn.Linear(width, inner, bias=False)
        self.value = nn.Linear(width, inner, bias=False)
        self.merge = nn.Linear(inner, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = (
            project(hidden).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        length, device = query.shape[2], hidden.device
        speeds = 1e-4 ** torch.linspace(0, 1, HEAD_WIDTH // 2, device=device)
        angles = torch.outer(torch.arange(length, device=device), speeds)
        future = torch.full((length, length), -torch.inf, device=device).triu(1)
        if isinstance(query, DTensor):
            angles, future = (DTensor.from_local(table, query.device_mesh) for table in (angles, future))
        cos, sin = angles.cos(), angles.sin()

        def turn(heads: Tensor) -> Tensor:
            real, imaginary = heads.chunk(2, dim=-1)
            return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1)

        # Spelled out, because torch has no sharding rule for its fused attention on the CPU.
        scores = turn(query) @ turn(key).mT / HEAD_WIDTH**0.5
        attended = (scores + future).softmax(-1) @ value
        return self.merge(attended.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, inner, bias=False)
        self.expand = nn.Linear(width, inner, bias=False)
        self.merge = nn.Linear(inner, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.merge(F.silu(self.gate(hidden)) * self.expand(hidden))


class Layer(nn.Module):
    def __init__(self, width: int, share: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(width), SelfAttention(width, width // share)
        self.feed_forward_norm, self.feed_forward = nn.RMSNorm(width), FeedForward(width, 3 * width // share)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.attention(self.attention_norm(hidden))
        return hidden + self.feed_forward(self.feed_forward_norm(hidden))


class Llama(nn.Module):
    """With `share`, it does only the arithmetic that one of that many ranks would."""

    def __init__(self, width: int = 64, layers: int = 4, share: int = 1) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.Sequential(*(Layer(width, share) for _ in range(layers)))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.layers(self.embedding(tokens))))


def next_token_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def _projections(column: ParallelStyle, row: ParallelStyle) -> dict[str, ParallelStyle]:
    columns = ("attention.query", "attention.key", "attention.value", "feed_forward.gate", "feed_forward.expand")
    rows = ("attention", "feed_forward")
    return {f"layers.*.{name}": column for name in columns} | {f"layers.*.{name}.merge": row for name in rows}


def tensor_parallel(model: Llama, mesh: DeviceMesh) -> nn.Module:
    """Only the projections are DTensors, so each one crosses the boundary twice."""
    return parallelize_module(model, mesh, _projections(ColwiseParallel(), RowwiseParallel()))


def sequence_parallel(model: Llama, mesh: DeviceMesh) -> nn.Module:
    """Activations are DTensors from the embedding to the logits."""
    gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    scatter = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    plan = _projections(ColwiseParallel(use_local_output=False), scatter) | {
        "embedding": ColwiseParallel(output_layouts=Shard(1), use_local_output=False),
        "layers.*.*_norm": SequenceParallel(),
        "layers.*.attention": gather,
        "layers.*.feed_forward": gather,
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh, plan)
