"""What people write when they leave DTensor: plain tensors, and collectives placed by hand."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

Collective = Callable[[Tensor, dist.ProcessGroup], Tensor]


def keep(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return x


def all_reduce(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    dist.all_reduce(x, group=group)
    return x


# The next three cut or join the sequence. It is the second dimension, and the batch is 1.
def all_gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    whole = x.new_empty(x.shape[1] * group.size(), x.shape[2])
    dist.all_gather_into_tensor(whole, x[0].contiguous(), group=group)
    return whole[None]


def reduce_scatter(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    part = x.new_empty(x.shape[1] // group.size(), x.shape[2])
    dist.reduce_scatter_tensor(part, x[0].contiguous(), group=group)
    return part[None]


def own_part(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return x.chunk(group.size(), 1)[group.rank()]


class Collectives(torch.autograd.Function):
    """One in the forward, and another in the backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup, forward: Collective, backward: Collective) -> Tensor:
        ctx.group, ctx.collective = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.collective(grad, ctx.group), None, None, None


def follow(module: nn.Module, mesh: DeviceMesh, forward: Collective, backward: Collective) -> None:
    inner, group = module.forward, mesh.get_group()
    module.forward = lambda x: Collectives.apply(inner(x), group, forward, backward)


def tensor_parallel(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    """`model` is the example's Llama, with one rank's share. Four all-reduces in place for each layer."""
    return _around_blocks(model, mesh, (keep, all_reduce))


def sequence_parallel(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    follow(model.embedding, mesh, own_part, all_gather)
    follow(model.norm, mesh, all_gather, own_part)
    return _around_blocks(model, mesh, (all_gather, reduce_scatter))


def _around_blocks(model: nn.Module, mesh: DeviceMesh, entering: tuple[Collective, Collective]) -> nn.Module:
    for layer in model.layers:
        for name in ("attention", "feed_forward"):
            follow(layer.get_submodule(f"{name}_norm"), mesh, *entering)
            follow(layer.get_submodule(f"{name}.merge"), mesh, *reversed(entering))
    return model
