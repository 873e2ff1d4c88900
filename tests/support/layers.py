"""Small layers under torch's parallel styles."""

import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import dtensor_dispatch

from .fused import TIMES, numbers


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
