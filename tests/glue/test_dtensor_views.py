"""Results that are views of DTensors, which are taken after the graph."""

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import aot_glue
from support.compiled import paths
from support.dtensors import GRID, collectives, first_difference, put
from support.ranks import on_ranks


def written_between(x):
    inner = x * 2
    first = inner[:, :2]
    first.mul_(3)
    return first, inner, inner.t()


VIEWS = {
    "of an input": lambda x: (x[:, :2], x.t(), x * 3),
    "in a chain": lambda x: (x.t()[1:].unsqueeze(0), x),
    "in pieces": lambda x: x.chunk(2, 1),
    "by its sizes": lambda x: (x.view(x.size(0), 2, -1), x.size(0)),
    "of one intermediate": lambda x: [(inner := x * 3)[:, 1], inner.t()],
    "that are written to": written_between,
    "that must be gathered": lambda x: (x[1:3],),
}


@on_ranks(2)
def test_views_of_dtensors(mesh):
    def outcome(function, rows, needs_grad):
        x = put(torch.arange(rows * 4.0).view(rows, 4), mesh, Shard(0)).requires_grad_(needs_grad)
        with collectives() as issued:
            results = function(x)
        tensors = [one for one in results if isinstance(one, torch.Tensor)]
        grads = torch.autograd.grad(sum(one.full_tensor().square().sum() for one in tensors), x) if needs_grad else ()
        facts = [(one.placements, one._base is x, one.full_tensor().tolist()) for one in (*tensors, *grads)]
        return facts, len(results), len(issued)

    for name, function in VIEWS.items():
        for needs_grad in (True, False):
            torch._dynamo.reset()
            compiled = aot_glue.compile(function, backend="aot_eager", fullgraph=True)
            for rows in (4, 6) if name in ("of an input", "by its sizes") else (4,):
                first, got, expected = (outcome(one, rows, needs_grad) for one in (compiled, compiled, function))
                assert first[0] == expected[0] and got == expected, (name, needs_grad, first_difference(got, expected))
            assert set(paths(compiled)) == {"direct"}, name


def with_a_view(result):
    return result, result.unsqueeze(-1)


def first_of_three(x):
    return torch.native_layer_norm(x, x.shape[1:], None, None, 1e-5)[0]


def gathered_and_written(x):
    inner = x * 2
    rows = inner[1:3]
    rows.add_(1)
    return rows, inner


def gathered_before_a_write(x):
    inner = x * 2
    rows = inner[1:3]
    inner.add_(1)
    return rows, inner


@torch.compiler.allow_in_graph
def write_and_view(x):
    return x.add_(1).t()


def ends_without_grad(x):
    view = x.t()
    torch.set_grad_enabled(False)
    return (view,)


def taken_without_grad(x):
    with torch.no_grad():
        view = x.t()
    return view, x * 2


def hooked(x):
    view = x.t()
    view.register_hook(lambda grad: grad * 7)
    return (view,)


def view_outcome(function, mesh, needs_grad):
    x = put(GRID, mesh, Shard(0)).requires_grad_(needs_grad)
    with torch.enable_grad():
        results = function(x)
    tracked = [one.to_local().square().sum() for one in results if one.grad_fn]
    grads = torch.autograd.grad(sum(tracked), x) if tracked else ()
    return [(one.placements, one.requires_grad, one.to_local().tolist()) for one in (*results, *grads)]


# Each function, whether its input needs grad, and whether its shapes are dynamic.
HARDER_VIEWS = {
    "of one of an op's results": (lambda x: with_a_view(first_of_three(x)), True, False),
    "that changes nothing": (lambda x: [(first := first_of_three(x)), first.contiguous()], True, False),
    "of a checkpoint's result": (lambda x: with_a_view(checkpoint(torch.sin, x, use_reentrant=False)), True, False),
    "by a whole shape": (lambda x: (x.view((x * 2).size()),), True, True),
    "by a function that also writes": (lambda x: [view := write_and_view(y := x * 2), y, view * 2], False, False),
    "before grad is turned off": (ends_without_grad, True, False),
    "without grad": (taken_without_grad, True, False),
    "detached": (lambda x: (x.detach(), x.detach().t()), True, False),
}


@pytest.mark.parametrize("name", HARDER_VIEWS)
def test_a_view_of_a_dtensor_is_as_in_eager(line, name):
    function, needs_grad, dynamic = HARDER_VIEWS[name]
    compiled = aot_glue.compile(function, backend="aot_eager", dynamic=dynamic)
    for _ in range(2):
        assert view_outcome(compiled, line, needs_grad) == view_outcome(function, line, needs_grad)


@on_ranks(2)
def test_a_view_that_would_differ_after_the_graph_is_left_to_torch(mesh):
    for function, needs_grad in ((gathered_and_written, False), (gathered_before_a_write, False), (hooked, True)):
        try:
            got = view_outcome(aot_glue.compile(function, backend="aot_eager"), mesh, needs_grad)
        except RuntimeError as error:
            assert needs_grad and "as_strided" in str(error)
        else:
            assert got == view_outcome(function, mesh, needs_grad), function.__name__


def test_a_backend_without_aot_autograd_keeps_its_views(line):
    compiled = aot_glue.compile(lambda x: (view := x.t(), view * 2), backend="eager")
    view, doubled = compiled(put(GRID, line, Shard(0)).requires_grad_())
    [grad] = torch.autograd.grad(doubled.to_local().sum(), view)
    assert_close(grad.to_local(), torch.full((4, 2), 2.0))
