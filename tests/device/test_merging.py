"""`merge_collectives`, where backward has a thread of its own and memory can be counted."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import dtensor_dispatch
from dtensor_dispatch._merging import choice
from support.devices import on_device
from support.dtensors import on_stock, put
from support.merging import Gated


def both_ways(device, mesh, run):
    """What was observed of a warm run on stock, and merged. The results must agree, where collectives are real."""
    results = []
    with on_stock():
        stock = [device.observe(lambda: results.append([one.cpu() for one in run()])) for _ in range(2)][-1]
    with dtensor_dispatch.enabled(merge_collectives=True):
        ours = [device.observe(lambda: results.append([one.cpu() for one in run()])) for _ in range(4)][-1]
    for result in results[2:] if device.has_peers else ():
        torch.testing.assert_close(result, results[0], rtol=1e-3, atol=1e-3)
    sent = [sum("[" in what for what, *_ in side.log) for side in (stock, ours)]
    assert sent[1] < sent[0] or mesh.size() == 1
    return stock, ours


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("layout", [Replicate(), Shard(1)], ids=str)
@on_device
def test_merged_layers_send_less_and_need_no_more_memory(device, mesh, layout, checkpoints):
    def run():
        x = device.randn(2, 64, 32).requires_grad_()
        functools.reduce(lambda x, block: x + call(block, x.tanh()), model, x).sin().sum().backward()
        gradients = [x.grad, *(parameter.grad.to_local() for parameter in model.parameters())]
        model.zero_grad()
        return gradients

    call = functools.partial(checkpoint, use_reentrant=False) if checkpoints else nn.Module.__call__
    model = nn.Sequential(*(Gated(width=32) for _ in range(3))).to(device.type)
    column, row = ColwiseParallel(input_layouts=layout), RowwiseParallel(output_layouts=layout)
    parallelize_module(model, mesh, {"*.gate": column, "*.up": column, "*.down": row}, src_data_rank=None)
    stock, ours = both_ways(device, mesh, run)
    # A whole gradient waits for the last reader, where stock holds a shard. That shows once a checkpoint has freed
    # stock's other gathers, and since `silu` between the readers needs three times its input here.
    waiting = 2 * 64 * 32 * 4 * (mesh.size() - 1)
    assert ours.peak <= stock.peak + waiting * (checkpoints and layout.is_shard())


@on_device
def test_merged_gradients_need_one_bucket_more(device, mesh):
    def run():
        parameters = [nn.Parameter(put(device.randn(32, 32), mesh, Replicate())) for _ in range(16)]
        for parameter in parameters:
            parameter.grad = put(device.randn(32, 32), mesh, Partial())
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=False)
        torch.optim.SGD(parameters, 0.1, foreach=False).step()
        return [parameter.detach().to_local() for parameter in parameters]

    choice.BUCKET_BYTES = 4 * 32 * 32 * 4
    stock, ours = both_ways(device, mesh, run)
    assert ours.peak <= stock.peak + choice.BUCKET_BYTES
