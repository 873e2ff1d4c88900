"""Composite ops with pointwise parts: `rms_norm`, which uses its input twice, and `linear` with a separate bias."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard

import dtensor_dispatch
from support.composite import R, replicated, rms_norm, warm
from support.dtensors import layouts, on_stock, put
from support.fused import NODE, assert_all_whole, assert_same_as_stock, hits, node_names
from support.ranks import on_ranks


def random(mesh, shape, placement=R, dtype=torch.float32):
    return put(torch.randn(shape).to(dtype), mesh, placement).requires_grad_()


def transposed_linear(x, weight, bias):
    return F.linear(x.transpose(0, 1), weight, bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@on_ranks(2)
def test_rms_norm_beside_a_residual_has_stocks_bits_in_every_layout(mesh, dtype):
    dtensor_dispatch.enable(strict=True, verify=dtype is torch.float32)
    for (placement,), (of_grad,), frozen in itertools.product(layouts(mesh, 2), layouts(mesh, 3), [None, 0, 1]):
        leaves = [random(mesh, (2, 4, 6), placement, dtype), random(mesh, (6,), R, dtype)]
        wanted = [leaf for place, leaf in enumerate(leaves) if leaf.requires_grad_(place != frozen).requires_grad]
        grad = random(mesh, (2, 4, 6), of_grad, dtype).detach()

        def run(leaves=leaves, wanted=wanted, grad=grad):
            x = leaves[0] * 1.5
            normed = rms_norm(x, leaves[1])
            return normed, torch.autograd.grad([normed, x.sin() * leaves[1]], wanted, [grad, grad])

        assert_same_as_stock(run, note=(placement, of_grad, frozen))
        assert hits()["aten.rms_norm.default"] == 1


@on_ranks(2)
def test_a_bias_that_is_added_separately(mesh):
    dtensor_dispatch.enable(strict=True, verify=True)
    for placements in [(R, Shard(0), Shard(0)), (Shard(2), Shard(1), R), (Shard(1), R, R)]:
        shapes = (4, 2, 6), (4, 6), (4,)
        inputs = [random(mesh, shape, placement) for shape, placement in zip(shapes, placements, strict=True)]

        def run(inputs=inputs):
            result = transposed_linear(*inputs)
            return result, torch.autograd.grad(result, inputs, result.detach().cos())

        assert_same_as_stock(run, note=placements)
        assert_all_whole()
        assert node_names(transposed_linear(*inputs))[0] == NODE


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("uses_result", [True, False])
@pytest.mark.parametrize("elsewhere", [False, True], ids=["here", "first backward on another thread"])
def test_a_double_backward_of_rms_norm(line, dtype, uses_result, elsewhere):
    leaves = [random(line, (2, 4, 6), R, dtype), random(line, (6,), R, dtype)]
    grad = random(line, (2, 4, 6), R, dtype).detach()

    def run():
        inputs = [leaf * 1.5 for leaf in leaves]
        result = rms_norm(*inputs)
        with ThreadPoolExecutor(1) as pool:
            backward = functools.partial(torch.autograd.grad, result, inputs, grad, create_graph=True)
            first = pool.submit(backward).result() if elsewhere else backward()
        total = sum((one * one).sum() for one in first) + ((result * result).sum() if uses_result else 0)
        return first, torch.autograd.grad(total, leaves)

    if elsewhere:  # which orders stock's own sums by that thread's numbers
        with on_stock():
            expected = run()
        warm(run)
        loose = {"rtol": 0.05, "atol": 0.5} if dtype is torch.bfloat16 else {"rtol": 1e-4, "atol": 1e-4}
        torch.testing.assert_close(*([one.to_local() for one in side[1]] for side in (run(), expected)), **loose)
    else:
        assert_same_as_stock(run)
    assert hits()["aten.rms_norm.default"] == 1


def test_compiled_autograd_traces_both_terms_of_the_input(line):
    inputs, grad = replicated(line, [(2, 4, 6), (6,)]), random(line, (2, 4, 6)).detach()
    with on_stock():
        expected = torch.autograd.grad(rms_norm(*inputs), inputs, grad)
    warm(lambda: rms_norm(*inputs))
    result = rms_norm(*inputs)
    torch._dynamo.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        got = torch.autograd.grad(result, inputs, grad)
    assert node_names(result) == [NODE]
    assert all(torch.equal(one.to_local(), other.to_local()) for one, other in zip(got, expected, strict=True))
