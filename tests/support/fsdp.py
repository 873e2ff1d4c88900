"""A small model under FSDP2, and a log of all that training it shows."""

import contextlib
import dataclasses
import functools
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from support.dtensors import describe


@dataclasses.dataclass
class Box:
    value: torch.Tensor


class Block(nn.Module):
    """No size divides evenly but that of `up`'s output, and `gain` leaves a rank with nothing."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.gain = nn.Linear(5, 8), nn.Linear(8, 5), nn.Parameter(torch.ones(1))

    def forward(self, x, shift=0.5, *, scale=None):
        shift = shift.value if isinstance(shift, Box) else shift
        return self.down(self.up(x + shift).relu()) * self.gain * (1 if scale is None else scale)


class Model(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.blocks, self.head, self.call = nn.ModuleList([Block(), Block()]), nn.Linear(5, 5), call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x).sin()


def make_model(mesh, before=None, call=lambda block, x: block(x), **options):
    torch.manual_seed(0)
    model = Model(call)
    if before:
        before(model)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def batch():
    return (torch.randn(3, 5) + dist.get_rank()).requires_grad_()


def step(model):
    x = batch()
    loss = model(x).float().sum()
    loss.backward()
    return loss.detach(), x.grad


def memory_of(model):
    """The version and the bytes held of each gathered parameter."""
    states = [module._get_fsdp_state() for module in model.modules() if isinstance(module, FSDPModule)]
    parameters = [parameter for state in states for parameter in state._fsdp_param_group.fsdp_params]
    return [(out._version, out.untyped_storage().nbytes()) for one in parameters for out in one.all_gather_outputs]


@contextlib.contextmanager
def fsdp_collectives(log):
    def noting(name, collective, *args, group, **kwargs):
        *_, source = tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        buffers = [(tensor.shape, tensor.dtype, tensor.is_inference() or tensor._version) for tensor in tensors]
        log.append((name, dist.get_process_group_ranks(group), buffers, source.tolist()))
        return collective(*args, group=group, **kwargs)

    names = [
        "all_gather_into_tensor",
        "all_gather_single",
        "reduce_scatter_tensor",
        "reduce_scatter_single",
        "all_reduce",
    ]
    found = {name: functools.partial(noting, name, getattr(dist, name)) for name in names if hasattr(dist, name)}
    with mock.patch.multiple(dist, **found):
        yield


def train(model, each_step=lambda model, index: step(model)):
    optimizer, log = torch.optim.SGD(model.parameters(), lr=0.1), []
    model.head.register_forward_hook(lambda *_: log.append(memory_of(model)))
    with fsdp_collectives(log):
        for index in range(3):
            log.append(each_step(model, index))
            log.append([describe([parameter.grad for parameter in model.parameters()]), memory_of(model)])
            optimizer.step()
            optimizer.zero_grad()
    return log, list(model.parameters())
