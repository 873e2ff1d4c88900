"""The handlers of loss_parallel, which are replayed from what they were heard to do."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import loss, loss_parallel

import dtensor_dispatch
from support.dtensors import GRID, RELEASE, assert_as_stock, counts, declined, put, replayed
from support.ranks import on_ranks


def step(logits, targets, **options):
    leaf = logits.detach().requires_grad_()
    with loss_parallel():
        value = F.cross_entropy(leaf, targets, **options)
        value.sum().backward()
    return value, leaf.grad


@on_ranks(3)
def test_losses_and_gradients_are_stocks(mesh):
    dtensor_dispatch.enable(strict=True)
    shapes, dtypes = ((4, 7), (2, 6, 3), (5,)), itertools.cycle([torch.float32, torch.bfloat16, torch.float64, None])
    for shape, reduction, weighted in itertools.product(shapes, ("mean", "sum", "none"), (False, True)):
        dim, dtype = min(len(shape) - 1, 1), next(dtypes)
        options = {"reduction": reduction, "weight": torch.rand(shape[dim], dtype=dtype) if weighted else None}
        dtensor_dispatch.clear_cache()
        # The second data are replayed from what was heard with the first, and the third ignore another class.
        for ignored in (1, 1, 2):
            logits, targets = torch.randn(shape, dtype=dtype), torch.randint(shape[dim], shape[:dim] + shape[dim + 1 :])
            arguments, options["ignore_index"] = (put(logits, mesh, Shard(dim)), targets), ignored
            assert_as_stock(lambda a=arguments, o=options: step(*a, **o), times=1, note=(shape, options))
            with replayed():
                value, _ = step(*arguments, **options)
            expected = F.cross_entropy(logits, targets, **options)
            torch.testing.assert_close(value.full_tensor(), expected, rtol=0.02, atol=0.02, equal_nan=True)


@pytest.mark.skipif(RELEASE < (2, 13), reason="loss_parallel takes only 1-D meshes")
@on_ranks(2, 2)
def test_a_batch_may_be_sharded_too(mesh):
    dtensor_dispatch.enable(strict=True, verify=True)
    for reduction in ("sum", "none") * 2:
        logits = put(torch.randn(5, 7), mesh, Shard(0), Shard(1))
        arguments = logits, put(torch.randint(7, (5,)), mesh, Shard(0), Replicate())
        assert_as_stock(lambda a=arguments, r=reduction: step(*a, reduction=r))
        with replayed():
            step(*arguments, reduction=reduction)
    with loss_parallel():
        assert_as_stock(lambda: F.cross_entropy(*arguments), raises=NotImplementedError)


def test_the_ops_have_their_own_plans_outside_the_block(line):
    logits, targets = put(GRID, line, Shard(1)), torch.arange(4)
    step(logits, targets)
    assert logits.log_softmax(1).placements != (Shard(1),)
    with loss_parallel(), replayed():
        assert logits.log_softmax(1).placements == (Shard(1),)


def test_a_patched_or_foreign_handler_is_called(line):
    logits, targets = put(GRID, line, Shard(1)), torch.arange(4)
    step(logits, targets)
    with mock.patch.object(loss, "_nll_loss_forward", wraps=loss._nll_loss_forward) as patch, declined("patched"):
        step(logits, targets)
    op = torch.ops.aten._log_softmax.default
    handler = mock.Mock(wraps=loss.customized_loss_ops[op])
    with mock.patch.dict(loss.customized_loss_ops, {op: handler}), declined("custom handler"):
        step(logits, targets)
    assert patch.call_count == handler.call_count == 1


def test_lengths_that_never_come_back_are_not_listened_to(line):
    inputs = [put(torch.randn(length, 4), line, Shard(1)) for length in range(1, 9)]
    with loss_parallel():
        counts()
        for logits in inputs:
            logits.log_softmax(1)
        assert counts() == (0, 8, 0)
        for expected in ((0, 1, 0), (1, 0, 0)):
            inputs[-1].log_softmax(1)
            assert counts() == expected
        inputs[0].log_softmax(1)
        assert counts() == (1, 0, 0)
