"""Calls of the composite ops at every rank, and inputs for them."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import dtensor_dispatch
from support.dtensors import put
from support.fused import (
    TIMES,
    numbers,
)

R = Replicate()


def layer_norm(x, *parameters):
    return F.layer_norm(x, x.shape[-1:], *parameters)


def rms_norm(x, *parameters):
    return F.rms_norm(x, x.shape[-1:], *parameters)


PRODUCTS = [
    *((F.linear, (x, (4, 6), *bias)) for x in [(4, 6), (2, 4, 6), (2, 2, 4, 6)] for bias in [(), ((4,),)]),
    (F.linear, ((6,), (4, 6), (4,))),
    *(
        (torch.matmul, shapes)
        for shapes in [
            ((6,), (6,)),
            ((4, 6), (6,)),
            ((4, 6), (6, 4)),
            ((2, 4, 6), (6,)),
            ((6,), (2, 6, 4)),
            ((2, 4, 6), (6, 4)),
            ((4, 6), (2, 6, 4)),
            ((2, 4, 6), (2, 6, 4)),
            ((2, 4, 6), (1, 6, 4)),
            ((2, 2, 4, 6), (2, 6, 4)),
        ]
    ),
]
LAYER_NORMS = [(layer_norm, ((2, 4, 6), *[(6,)] * count)) for count in range(3)]
RMS_NORMS = [(rms_norm, ((2, 4, 6), *[(6,)] * count)) for count in range(2)]


def each(calls):
    return pytest.mark.parametrize(("op", "shapes"), calls, ids=lambda value: getattr(value, "__name__", str(value)))


def replicated(mesh, shapes, grad=True):
    return [put(numbers(*shape, seed=i), mesh, R).requires_grad_(grad) for i, shape in enumerate(shapes)]


def with_gradients(op, inputs):
    result = op(*inputs)
    wanted = [x for x in inputs if x.requires_grad]
    return result, torch.autograd.grad(result, wanted, put(numbers(*result.shape), result.device_mesh, R))


def column_parallel(mesh, rows=4):
    """An input, and a weight that is sharded by rows."""
    return put(numbers(2, rows, 6), mesh, R).requires_grad_(), put(numbers(4, 6), mesh, Shard(0)).requires_grad_()


def warm(run):
    for _ in range(TIMES):
        run()
    dtensor_dispatch.reset_stats()
