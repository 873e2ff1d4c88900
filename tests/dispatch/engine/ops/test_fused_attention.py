"""The attention kernels of GPUs, on meta tensors, which have their results' shapes and strides."""

import functools

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard

from support.dtensors import assert_as_stock, replayed

aten = torch.ops.aten
KERNELS = {
    "flash": aten._scaled_dot_product_flash_attention,
    "efficient": lambda *inputs: aten._scaled_dot_product_efficient_attention(*inputs, None, True),
    "cudnn": lambda *inputs: aten._scaled_dot_product_cudnn_attention(*inputs, None, True),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_across_shapes(line, kernel):
    def run(batch, queries, keys):
        def heads(length):
            local = torch.empty(batch, length, 2, 64, dtype=torch.bfloat16, device="meta")
            return DTensor.from_local(local, line, [Shard(2)]).transpose(1, 2).requires_grad_()

        inputs = [heads(length) for length in (queries, keys, keys)]
        result, log_sums, *_ = KERNELS[kernel](*inputs)
        return result, log_sums, torch.autograd.grad(result, inputs, result.detach())

    # The efficient kernel pads its log-sums to 32 rows.
    for shape in [(2, 8, 8), (3, 17, 17), (3, 32, 32), (3, 33, 33), (1, 64, 64), (2, 1, 40), (2, 5, 9)]:
        assert_as_stock(functools.partial(run, *shape), values=False, note=shape)
        with replayed():
            run(*shape)
