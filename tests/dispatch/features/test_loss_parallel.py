"""The handlers of loss_parallel, which are replayed from what they were heard to do."""

import functools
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
    if leaf.ndim > 2:  # there, stock's local strides are not those of its DTensor
        return value, leaf.grad.placements, leaf.grad.stride(), leaf.grad.to_local().contiguous()
    return value, leaf.grad


def check(mesh, shape, dtype, reduction, weighted, against_plain=False):
    dim = min(len(shape) - 1, 1)
    options = {"reduction": reduction, "weight": torch.rand(shape[dim], dtype=dtype) if weighted else None}
    dtensor_dispatch.clear_cache()
    # The second data are replayed from what was heard with the first, and the third ignore another class.
    for ignored in (1, 1, 2):
        logits, targets = torch.randn(shape, dtype=dtype), torch.randint(shape[dim], shape[:dim] + shape[dim + 1 :])
        run = functools.partial(step, put(logits, mesh, Shard(dim)), targets, ignore_index=ignored, **options)
        assert_as_stock(run, times=1, note=(shape, dtype, ignored, options))
        with replayed():
            value, *_ = run()
        if against_plain:
            expected = F.cross_entropy(logits, targets, ignore_index=ignored, **options)
            torch.testing.assert_close(value.full_tensor(), expected, rtol=0.02, atol=0.02, equal_nan=True)


@pytest.mark.parametrize("shape", [(4, 7), (2, 6, 3), (5,)], ids=str)
def test_losses_and_gradients_are_stocks(line, shape):
    """Without peers, an all-reduce leaves its tensor as it is, so the values can still be compared."""
    dtypes = itertools.cycle([torch.float32, torch.bfloat16, torch.float64, torch.float16, None][len(shape) - 1 :])
    for reduction, weighted in itertools.product(("mean", "sum", "none"), (False, True)):
        check(line, shape, next(dtypes), reduction, weighted)


@on_ranks(2)
def test_real_ranks_give_the_plain_loss(mesh):
    dtensor_dispatch.enable(strict=True)
    check(mesh, (4, 7), torch.float32, "mean", weighted=True, against_plain=True)
    check(mesh, (2, 5, 3), torch.bfloat16, "none", weighted=False, against_plain=True)


@pytest.mark.skipif(RELEASE < (2, 13), reason="loss_parallel takes only 1-D meshes")
@dtensor_dispatch.enabled(strict=True, verify=True)
def test_a_batch_may_be_sharded_too(square):
    for reduction in ("sum", "none") * 2:
        logits = put(torch.randn(5, 7), square, Shard(0), Shard(1))
        arguments = logits, put(torch.randint(7, (5,)), square, Shard(0), Replicate())
        assert_as_stock(lambda a=arguments, r=reduction: step(*a, reduction=r))
        with replayed():
            step(*arguments, reduction=reduction)
    with loss_parallel():
        assert_as_stock(lambda: F.cross_entropy(*arguments), raises=NotImplementedError)


def test_a_mesh_of_the_same_shape_reduces_over_its_own_group(cube):
    for name in ("dp", "tp"):
        assert_as_stock(functools.partial(step, put(GRID, cube[name], Shard(1)), torch.arange(4)))


def test_a_replay_raises_for_a_class_that_has_no_weight(line):
    run = functools.partial(step, put(GRID, line, Shard(1)), weight=torch.ones(4))
    run(torch.arange(4))

    def out_of_range():
        with loss_parallel(), pytest.raises(RuntimeError, match="out of bounds") as raised:
            F.cross_entropy(*run.args, torch.arange(4) + 1, **run.keywords)
        return str(raised.value)

    assert_as_stock(out_of_range)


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
