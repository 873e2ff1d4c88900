"""The gradient of a layer's input is on its way before that of its weight is computed."""

import contextlib
import functools

import pytest
import torch

from support.merging import WIDTH, Pair, merge
from support.ranks import on_ranks
from support.training import import_benchmark


@contextlib.contextmanager
def happenings():
    """Matrix products, collectives and waits, in their order."""
    seen = []

    def kernel(op, word, keys, *args):
        seen.append(word)
        return op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args)

    functional = torch.ops._c10d_functional
    ops = {torch.ops.aten.mm.default: "mm", functional.wait_tensor.default: "wait"}
    ops |= dict.fromkeys([functional.all_reduce.default, functional.reduce_scatter_tensor.default], "send")
    with contextlib.ExitStack() as stack:
        for op, word in ops.items():
            library = stack.enter_context(torch.library._scoped_library(op.namespace, "IMPL"))
            library.impl(op, functools.partial(kernel, op, word), "BackendSelect", with_keyset=True)
        yield seen


def last_backward(pair, steps=4):
    with happenings() as seen:
        for _ in range(steps):
            x = torch.randn(2, 4, WIDTH, dtype=pair.dtype, requires_grad=True)
            loss = (pair.ours.gate(x) * pair.ours.up(x)).sum()
            seen.clear()
            loss.backward()
    return " ".join(seen)


@pytest.mark.parametrize("sequence", [False, True])
@on_ranks(2)
def test_the_last_reader_sends_between_its_two_products(mesh, sequence):
    merge(mesh)
    assert last_backward(Pair(mesh, sequence, bias=True)).removesuffix(" wait") == "mm mm mm send mm"


@on_ranks(2)
def test_a_hook_on_the_weight_runs_before_the_collective_as_on_a_rank_that_missed(mesh):
    merge(mesh)
    pair = Pair(mesh, sequence=False)
    pair.ours.gate.weight.register_post_accumulate_grad_hook(lambda _: None)
    assert last_backward(pair) == "mm mm mm mm send wait"


@on_ranks(2)
def test_so_it_does_under_the_styles_of_transformers(mesh):
    merge(mesh)
    feed_forward = import_benchmark("transformers_llama").tensor_parallel(mesh).model.layers[0].mlp
    with happenings() as seen:
        for _ in range(4):
            loss = feed_forward(torch.randn(2, 4, feed_forward.hidden_size, requires_grad=True)).sum()
            seen.clear()
            loss.backward()
    assert seen[-4:] == ["mm", "send", "mm", "wait"]
