"""The one autograd node of a composite op: what it saves, and the unusual ways of running it."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard

import dtensor_dispatch
from support.composite import LAYER_NORMS, PRODUCTS, R, column_parallel, layer_norm, replicated, warm
from support.dtensors import on_stock, put
from support.fused import (
    NODE,
    assert_same_as_stock,
    hits,
    node_names,
    numbers,
    python_calls,
    reasons_taken_apart,
    same_as_stock,
)
from support.ranks import on_ranks


def test_a_warm_backward_runs_no_python_of_ours(line):
    x, w = column_parallel(line)
    grad = put(numbers(2, 4, 4), line, Shard(2))
    warm(lambda: torch.autograd.grad(F.linear(x, w), (x, w), grad))
    node = F.linear(x, w).grad_fn
    with torch.no_grad():
        assert python_calls(lambda: node(grad)) == []


@on_ranks(2)
def test_a_double_backward_has_stocks_bits(mesh):
    dtensor_dispatch.enable(strict=True)
    for op, shapes in PRODUCTS + LAYER_NORMS[:1]:
        leaves = replicated(mesh, shapes)

        def run(op=op, leaves=leaves):
            inputs = [x * 1.5 for x in leaves]
            result = op(*inputs)
            first = torch.autograd.grad((result * result).sum(), inputs, create_graph=True)
            total = sum((grad * grad).sum() for grad in first) + (result * 0.3).sum() + (inputs[0] * 0.7).sum()
            return first, torch.autograd.grad(total, leaves)

        raised = same_as_stock(run, note=(op, shapes))
        assert raised is None or op is layer_norm
        assert "double backward" in reasons_taken_apart()


@pytest.mark.parametrize("together", [True, False])
def test_a_penalty_on_the_gradient_with_a_shared_weight(line, together):
    """Its backward must reach the weight without running the forward's nodes, and add the terms in stock's order."""

    def run():
        (x, w, bias), hooked = replicated(line, [(2, 4, 6), (6, 6), (6,)]), []
        result = x
        for depth in range(3):
            result = F.linear(result, w, bias)
            result.register_hook(lambda grad, depth=depth: hooked.append((depth, grad is None)))
        loss = (result * result).sum()
        (first,) = torch.autograd.grad(result.sum(), x, create_graph=True)
        penalty = (first * first).sum()
        for total in [penalty + loss] if together else [penalty, loss]:
            total.backward()
        return x.grad, w.grad, bias.grad, hooked

    assert_same_as_stock(run)
    assert hits()["aten.linear.default"] == 3


@on_ranks(2)
def test_writing_to_a_result_that_is_a_view_on_stock(mesh):
    dtensor_dispatch.enable(strict=True)
    for used_before, frozen in itertools.product([False, True], repeat=2):
        x, w = column_parallel(mesh)
        bias, term = put(numbers(4), mesh, Shard(0)).requires_grad_(), put(numbers(2, 4, 4), mesh, R).requires_grad_()
        inputs = [one.requires_grad_(not frozen) for one in (x, w, bias)]

        def run(inputs=inputs, term=term, used_before=used_before, frozen=frozen):
            result = F.linear(*inputs)
            other = (result * 3).sum() if used_before else 0
            total = result.add_(term).relu_().sum() + other
            return result._is_view(), torch.autograd.grad(total, [term] if frozen else [term, *inputs])

        assert_same_as_stock(run, note=(used_before, frozen))
        assert hits()["aten.linear.default"] == 1 and "aten.addmm.default" not in hits()


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_view_that_was_used_on_another_thread_and_then_written_to(line, retain_graph):
    """That thread's nodes have lower sequence numbers, so the base's gradient comes first."""

    def run():
        inputs = replicated(line, [(2, 4, 6), (4, 6), (4,)])
        result = F.linear(*inputs)
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(lambda: (result * 3).sum()).result()
        return torch.autograd.grad(result.relu_().sum() + other, inputs, retain_graph=retain_graph)

    assert_same_as_stock(run)
    assert hits()["aten.linear.default"] == 1 and "aten.addmm.default" not in hits()


def test_a_backward_under_autocast_casts_between_the_parts(line):
    inputs = replicated(line, [(3, 2, 4, 6), (2, 6, 4)])

    def run():
        result = torch.matmul(*inputs)
        with torch.autocast("cpu"):
            return torch.autograd.grad(result, inputs, put(numbers(3, 2, 4, 4), line, R))

    assert_same_as_stock(run)
    assert "autocast" in reasons_taken_apart()


def test_a_saved_input_gives_the_local_tensor_that_it_has_by_then(line):
    def run():
        x, w = replicated(line, [(4, 6), (6, 4)])
        result = x @ w
        x._local_tensor = x._local_tensor * 2
        return torch.autograd.grad(result.sum(), w)

    assert_same_as_stock(run)
    assert hits()["composite backward"] == 1


def test_a_gradient_that_is_also_a_saved_input_leaves_no_tape(line):
    x, w = replicated(line, [(6, 6), (6, 6)])
    x, grads = x.detach(), [put(numbers(6, 6, seed=9), line, R)]
    with on_stock():
        (expected,) = torch.autograd.grad(x @ w, w, grads[0])
    for grad in (x, x, x, *grads):
        (got,) = torch.autograd.grad(x @ w, w, grad)
    assert torch.equal(got.to_local(), expected.to_local()) and "composite backward" in hits()


def test_compiled_autograd_tells_two_ops_of_the_same_shapes_apart(line):
    inputs, grad = replicated(line, [(6, 6), (6, 6)]), put(numbers(6, 6), line, R)
    torch._dynamo.reset()
    for op in (F.linear, torch.matmul):
        expected = torch.autograd.grad(op(*inputs), inputs, grad)
        result = op(*inputs)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"), dynamic=True):
            got = torch.autograd.grad(result, inputs, grad)
        assert node_names(result) == [NODE]
        assert all(torch.equal(one.to_local(), other.to_local()) for one, other in zip(got, expected, strict=True))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_autograd_traces_the_node(line, backend):
    x, w = column_parallel(line)
    bias, grad = put(numbers(4), line, Shard(0)).requires_grad_(), put(numbers(2, 4, 4), line, Shard(2))
    with on_stock():
        expected = torch.autograd.grad(F.linear(x, w, bias), (x, w, bias), grad)
    torch._dynamo.reset()
    for _ in range(2):
        F.linear(x, w, bias)
        result = F.linear(x, w, bias)
        assert node_names(result) == [NODE]
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend, fullgraph=True)):
            got = torch.autograd.grad(result, (x, w, bias), grad)
        for one, other in zip(got, expected, strict=True):
            assert one.placements == other.placements and torch.equal(one.to_local(), other.to_local())


@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_writing_to_an_input_raises_only_if_it_was_saved(line, written, frozen):
    def run():
        inputs = [(x * 1).detach() if i == frozen else x * 1 for i, x in enumerate(column_parallel(line))]
        result = F.linear(*inputs)
        with torch.no_grad():
            inputs[written].mul_(2)
        result.sum().backward()

    assert same_as_stock(run, values=False) is (RuntimeError if frozen in (None, written) else None)
    assert "aten.mm.default" not in hits()


def test_a_second_backward_needs_retain_graph(line):
    x, w = column_parallel(line)
    warm(lambda: F.linear(x, w).sum().backward())
    result = F.linear(x, w)
    first, second = (torch.autograd.grad(result.sum(), w, retain_graph=keep)[0] for keep in (True, False))
    assert node_names(result) == [NODE] and torch.equal(first.to_local(), second.to_local())
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(result.sum(), w)


def test_the_input_of_a_frozen_weight_is_not_kept(line):
    leaf, w = column_parallel(line)
    for frozen in (True, False):
        w.requires_grad_(not frozen)
        warm(lambda: F.linear(leaf * 1, w))
        x = leaf * 1
        storage = torch.multiprocessing.reductions.StorageWeakRef(x._local_tensor.untyped_storage())
        result = F.linear(x, w)
        del x
        assert node_names(result)[0] == NODE and storage.expired() == frozen
        result.sum().backward()
        assert storage.expired()
