"""Gradients under `loss_parallel`, against plain tensors."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import loss_parallel

import dtensor_dispatch
from dtensor_dispatch._corrections import facts
from support.dtensors import RELEASE, collectives, on_stock, replayed
from support.ranks import on_ranks
from support.truth import difference, spread
from support.values import COLUMNS, ROWS, WHOLE, grid, integers

TARGETS = integers(4, -100, 0, 2, 2, 1)


def with_hook(log_p, targets):
    log_p.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return F.nll_loss(log_p, targets)


def with_hook_in_place(log_p, targets):
    def clamp(gradient):
        gradient.clamp_(-0.1, 0.1)

    log_p.register_hook(clamp)
    return F.nll_loss(log_p, targets)


def with_hook_on_data(log_p, targets):
    def double(gradient):
        gradient.data.mul_(2)

    log_p.register_hook(double)
    return F.nll_loss(log_p, targets)


# Of log-probabilities and targets. Stock is right for the first few.
ONLY_NLL = [
    F.nll_loss,
    lambda log_p, targets: F.nll_loss(log_p.double(), targets),
    lambda log_p, targets: F.nll_loss(log_p.view(2, 3, 5).transpose(1, 2), targets.view(2, 3), reduction="none").sum(),
    lambda log_p, targets: F.nll_loss(log_p[1:].double(), targets[1:]),
]
OTHER_USES = [
    lambda log_p, targets: F.nll_loss(log_p, targets) + (log_p.exp() * log_p).sum(),
    lambda log_p, targets: F.nll_loss(log_p, targets) + F.nll_loss(log_p, targets * 0) * 2,
    lambda log_p, targets: F.nll_loss(log_p * 2, targets),
    lambda log_p, targets: F.nll_loss(log_p + 1, targets),
    lambda log_p, targets: F.nll_loss(log_p.sin(), targets),
    lambda log_p, targets: F.nll_loss(log_p.view(1, 2, 3, 5).permute(0, 3, 1, 2).contiguous(), targets.view(1, 2, 3)),
    lambda log_p, targets: (log_p.detach().mul(2).exp() * log_p).sum(),
    with_hook,
    with_hook_in_place,
    with_hook_on_data,
]


def gradient(loss, logits, targets):
    logits = logits.detach().requires_grad_()
    with loss_parallel() if isinstance(logits, DTensor) else contextlib.nullcontext():
        return torch.autograd.grad(loss(logits.log_softmax(-1), targets), logits)[0]


def operands(mesh, dtype=torch.float32):
    return spread(grid(6, 5).to(dtype), mesh, COLUMNS), spread(TARGETS, mesh, WHOLE)


@on_ranks((2,), (3,))
def test_every_use_of_the_log_probabilities_has_its_gradient(mesh):
    dtensor_dispatch.enable(strict=True)
    for (place, loss), _ in itertools.product(enumerate(ONLY_NLL + OTHER_USES), range(2)):
        assert not difference(gradient(loss, *operands(mesh)), gradient(loss, grid(6, 5), TARGETS)), place


@on_ranks(2)
def test_a_cross_entropy_keeps_its_bits_and_sends_nothing_more(mesh):
    def run(loss, dtype):
        with collectives() as issued:
            result = gradient(loss, *operands(mesh, dtype))
        return result.placements, result.stride(), repr(result.to_local().tolist()), issued

    dtensor_dispatch.enable(strict=True)
    for (place, loss), dtype in itertools.product(enumerate(ONLY_NLL), (torch.float32, torch.bfloat16, torch.float16)):
        with on_stock():
            expected = run(loss, dtype)
        assert run(loss, dtype) == expected, (place, dtype)
        with replayed():
            assert run(loss, dtype) == expected


@on_ranks(2)
def test_the_gradients_of_the_log_probabilities_and_of_a_gradient_are_true(mesh):
    def run(logits, targets):
        log_p = logits.requires_grad_().log_softmax(1)
        first, own = torch.autograd.grad(F.nll_loss(log_p, targets), [logits, log_p], create_graph=True)
        return own, torch.autograd.grad(first.square().sum(), logits)

    dtensor_dispatch.enable(strict=True)
    expected = run(grid(6, 5), TARGETS)
    with loss_parallel():
        assert not difference(run(*operands(mesh)), expected)


@pytest.mark.skipif(RELEASE < (2, 13), reason="loss_parallel takes only 1-D meshes")
@on_ranks(2, 2)
def test_the_batch_may_be_sharded_too(mesh):
    def loss(log_p, targets):
        return (F.nll_loss(log_p, targets, reduction="none") * 3).sum() + log_p.sin().sum()

    dtensor_dispatch.enable(strict=True)
    for order in (1, -1):
        ours = spread(grid(5, 5), mesh, *[ROWS, COLUMNS][::order]), spread(TARGETS[:5], mesh, *[ROWS, WHOLE][::order])
        assert not difference(gradient(loss, *ours), gradient(loss, grid(5, 5), TARGETS[:5]))


@on_ranks(2)
def test_an_image_and_a_partial_gradient_of_the_loss(mesh):
    dtensor_dispatch.enable(strict=True)
    plain, targets = grid(2, 5, 2, 3).requires_grad_(), torch.arange(12).view(2, 2, 3) % 5
    ours = spread(plain, mesh, Shard(1)).requires_grad_()
    F.cross_entropy(plain, targets).backward(torch.tensor(3.0))
    with loss_parallel():
        F.cross_entropy(ours, targets).backward(spread(torch.ones(3), mesh, ROWS).sum())
    assert not difference(ours.grad, plain.grad)


@on_ranks(2)
def test_weights_may_be_wider_than_the_logits(mesh):
    def loss(log_p, targets):
        return F.nll_loss(log_p, targets, grid(5).abs())

    dtensor_dispatch.enable(strict=True)
    got = gradient(loss, *operands(mesh, torch.bfloat16)).full_tensor()
    torch.testing.assert_close(got, gradient(loss, grid(6, 5), TARGETS).bfloat16(), rtol=0.05, atol=1e-3)
    assert not facts.by_address


@on_ranks(2)
def test_so_it_is_in_a_compiled_graph(mesh):
    dtensor_dispatch.enable(strict=True)
    for loss, sent in ((ONLY_NLL[0], 0), (ONLY_NLL[1], 0), (OTHER_USES[0], 1)):
        logits, targets = operands(mesh)
        torch._dynamo.reset()
        with loss_parallel():
            compiled = torch.compile(lambda x, y, loss=loss: loss(x.log_softmax(1), y), backend="aot_eager")
            value = compiled(logits.requires_grad_(), targets)
            with collectives() as issued:
                value.backward()
        assert not difference(logits.grad, gradient(loss, grid(6, 5), TARGETS)) and len(issued) == sent
