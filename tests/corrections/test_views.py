"""A view that had to be redistributed behaves as a view of a plain tensor does."""

import contextlib
import gc
import itertools
import os
import weakref
from unittest import mock

import pytest
import torch
from torch._functorch.aot_autograd import aot_function
from torch._functorch.compilers import nop
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils._debug_mode import DebugMode
from torch.utils._pytree import tree_map

import aot_glue
import dtensor_dispatch
from dtensor_dispatch._corrections import boxes, copies
from support.dtensors import RELEASE, collectives, declined, on_stock, replayed
from support.ranks import on_ranks
from support.truth import difference, spread
from support.values import COLUMNS, ROWS, SUM, WHOLE, grid

from .faults import normalise_batch


def read_after_a_write_to_the_base(x):
    rows = x[1:]
    x.mul_(2)
    return rows, rows + 1


def write_after_a_write_to_the_base(x):
    row = x[0]
    x.mul_(2)
    return row.add_(1)


def overlapping_views(x):
    first, last, column = x[:3], x[2:], x[:, 1]
    first.mul_(2), last.add_(1), column.neg_()
    return first, last, column


def rows_one_by_one(x):
    rows, tail = [x[index] for index in range(-5, 0)], x[-2:]
    for index, row in enumerate(rows):
        row.mul_(index + 2)
    return rows, tail[1, 1:].neg_(), tail


def a_view_of_an_expanded_base(x):
    x[:, :1].t().expand(3, 5)[:, 1:].zero_()
    return ()


def a_view_of_a_view(x):
    inner = x[1:].t()[1:]
    x.add_(1), inner[0].mul_(3), x.mul_(2)
    return inner


def through_data_and_detach(x):
    row, rows = x[0].data, x[2:].detach()
    row.zero_(), x.data.add_(1), rows.mul_(2)
    return row, rows


@torch.inference_mode()
def in_inference_mode(x):
    rows = x[1:4]
    rows.mul_(2), x.add_(1)
    x[0].fill_(7)
    return rows


def in_lists_and_outs(x):
    first, last = x[0], x[-1]
    torch._foreach_mul_([first, last], 3), torch._foreach_add_([x], 1.0)
    return torch.add(first, last, out=first)


def a_reshape_that_copies(x):
    with torch.inference_mode():
        return x.t().reshape(-1).zero_()


PROGRAMS = [
    read_after_a_write_to_the_base,
    write_after_a_write_to_the_base,
    overlapping_views,
    a_view_of_a_view,
    rows_one_by_one,
    through_data_and_detach,
    in_inference_mode,
    in_lists_and_outs,
]


def assert_as_plain(program, mesh, layout, run=None, rows=5):
    ours, plain = spread(grid(rows, 4), mesh, *layout), grid(rows, 4)
    assert (found := difference(((run or program)(ours), ours), (program(plain), plain))) is None, (program, found)


@pytest.mark.filterwarnings("error::dtensor_dispatch.WrongResultWarning")
@on_ranks((2,), (3,), (2, 2))
def test_views_and_their_base_see_each_others_writes(mesh):
    dtensor_dispatch.enable(strict=True)
    layouts = [(ROWS,)] if mesh.ndim == 1 else [(ROWS, ROWS), (ROWS, COLUMNS), (WHOLE, ROWS)]
    for program, layout, _ in itertools.product(PROGRAMS, layouts, range(2)):
        assert_as_plain(program, mesh, layout)
    assert_as_plain(a_view_of_an_expanded_base, mesh, layouts[0])
    assert_as_plain(a_reshape_that_copies, mesh, layouts[0], rows=12)


def compiled(program):
    """torch cannot return such a view from a graph."""
    return torch.compile(lambda x: tree_map(torch.clone, program(x)), backend="aot_eager", fullgraph=True)


@on_ranks(2)
def test_so_they_do_in_a_compiled_graph(mesh):
    dtensor_dispatch.enable(strict=True)
    for program in PROGRAMS[:4]:
        torch._dynamo.reset()
        assert_as_plain(program, mesh, [ROWS], compiled(program))


@on_ranks(2)
def test_a_compiled_write_under_autograd_gathers_once(mesh):
    dtensor_dispatch.enable(strict=True)
    run = torch.compile(lambda x: (x * 2)[:, :3].relu_() * 3, backend="aot_eager")
    run(x := spread(grid(4, 6), mesh, COLUMNS).requires_grad_())
    with collectives() as issued:
        result = run(x)
    assert len(issued) == 1 and difference(result, (grid(4, 6) * 2)[:, :3].relu() * 3) is None


@pytest.mark.parametrize("compile", [torch.compile, aot_glue.compile], ids=["torch", "aot-glue"])
@on_ranks(2)
def test_a_compiled_write_to_the_base_reaches_an_eager_view(mesh, compile):
    dtensor_dispatch.enable(strict=True)
    double = compile(lambda x: x.mul_(2), backend="aot_eager")
    add_one = compile(lambda x: x + 1, backend="aot_eager")
    x = spread(grid(4, 2), mesh, ROWS)
    row = x[3]
    for factor in (2, 4, 8):
        double(x)
        assert torch.equal(add_one(row).full_tensor(), grid(4, 2)[3] * factor + 1)


@pytest.mark.parametrize("compile", [torch.compile, aot_glue.compile], ids=["torch", "aot-glue"])
@on_ranks(2)
def test_a_compiled_write_to_a_view_reaches_its_base(mesh, compile):
    functions = lambda x: x.mul_(2).sum(), lambda x: x.data.mul_(2).sum(), lambda x: x[:].mul_(2).sum()
    older = compile(lambda x: x.mul_(2).sum(), backend="aot_eager")
    older(spread(grid(4, 2), mesh, ROWS)[1:])
    dtensor_dispatch.enable(strict=True)
    for double in (older, *(compile(function, backend="aot_eager") for function in functions)):
        ours, plain = spread(grid(4, 2), mesh, ROWS), grid(4, 2)
        for _ in range(3):
            double(ours[1:]), plain[1:].mul_(2)
            assert not difference(ours, plain)


@on_ranks(2)
def test_a_graph_may_hold_what_it_writes_to(mesh):
    dtensor_dispatch.enable(strict=True)
    weight, x = torch.nn.Parameter(spread(grid(4, 2), mesh, ROWS)), spread(grid(4, 2), mesh, ROWS)
    weight.grad, rows, static = torch.ones_like(weight), weight.detach()[1:], x[1:]
    torch._dynamo.mark_static_address(static, guard=True)
    step = torch.compile(torch.optim.SGD([weight], 1).step, backend="aot_eager")
    double = torch.compile(lambda: static.mul_(2).sum(), backend="aot_eager")
    for steps in (1, 2):
        step(), double()
        assert not difference((rows, x[1:]), (grid(4, 2)[1:] - steps, grid(4, 2)[1:] * 2**steps))


needs_batch_norm = pytest.mark.skipif(RELEASE < (2, 12), reason="it has no rule for batch norm")


@needs_batch_norm
@pytest.mark.parametrize("layout", [COLUMNS, ROWS], ids=str)
@pytest.mark.parametrize("native", [True, False], ids=["loop", "torch's path"])
@on_ranks(2)
def test_running_statistics_and_their_views_see_each_others_updates(mesh, native, layout):
    """Batch norm's schema does not say that it writes to them."""

    def program(x, mean, variance):
        last, first = mean[1:], variance[:3]
        for _ in range(2):
            normalise_batch(x, mean, variance), normalise_batch(x[:, :3], last, first)
        return last, first, mean, variance

    dtensor_dispatch.enable(strict=True)
    plain = grid(3, 4), torch.zeros(4), torch.ones(4)
    ours = [spread(tensor, mesh, placement) for tensor, placement in zip(plain, (layout, ROWS, ROWS), strict=True)]
    with contextlib.nullcontext() if native else DebugMode():
        assert not difference(program(*ours), program(*plain))


@needs_batch_norm
@on_ranks(2)
def test_plain_running_statistics_are_updated_under_implicit_replication(mesh):
    dtensor_dispatch.enable(strict=True)
    ours, plain = ([torch.zeros(4), torch.ones(4)] for _ in range(2))
    for _ in range(2):
        with implicit_replication():
            result = normalise_batch(spread(grid(3, 4), mesh, COLUMNS), *ours)
        assert not difference((result, ours), (normalise_batch(grid(3, 4), *plain), plain))


@pytest.mark.skipif(RELEASE < (2, 13), reason="Dynamo leaves this batch norm out of the graph")
@on_ranks(2)
def test_a_graphs_running_statistics_reach_their_views(mesh):
    dtensor_dispatch.enable(strict=True)
    run = torch.compile(normalise_batch, backend="aot_eager")
    mean, variance, plain = spread(torch.zeros(4), mesh, ROWS), spread(torch.ones(4), mesh, ROWS), torch.zeros(4)
    last = mean[1:]
    run(spread(grid(3, 4), mesh, COLUMNS), mean, variance), normalise_batch(grid(3, 4), plain, torch.ones(4))
    assert not difference(last, plain[1:])


@on_ranks(2)
def test_a_graph_that_is_not_dynamos_reaches_views_and_refuses_to_write_to_one(mesh):
    dtensor_dispatch.enable(strict=True)
    double = aot_function(lambda x: x.mul_(2).sum(), nop, keep_inference_input_mutations=True)
    x = spread(grid(4, 2), mesh, ROWS)
    rows = x[1:]
    double(x)
    assert not difference(rows, grid(4, 2)[1:] * 2)
    with pytest.raises(RuntimeError, match="cannot reach its base"):
        aot_function(lambda x: x.mul_(2).sum(), nop, keep_inference_input_mutations=True)(rows)


@on_ranks(2)
def test_a_graph_that_writes_refuses_a_view_beside_its_base(mesh):
    dtensor_dispatch.enable(strict=True)
    run = torch.compile(lambda written, read: written.mul_(2).sum() + read.sum(), backend="aot_eager", dynamic=False)
    x = spread(grid(4, 2), mesh, ROWS)
    pairs = (x, x[1:]), (x[1:], x), (x[1:], x[:2])
    for pair in (*pairs, (x[2:], x[:2])):  # torch raises by itself if it is such a pair that it compiles for
        run(*map(torch.clone, pair))
    for operands in pairs:
        with pytest.raises(RuntimeError, match="take the view inside"):
            run(*operands)
    assert not difference(x, grid(4, 2))
    run(x[2:], x[:2])
    assert not difference(x, grid(4, 2) * torch.tensor([[1], [1], [2], [2]]))


@on_ranks(2)
def test_a_write_that_cannot_reach_the_base_raises(mesh):
    dtensor_dispatch.enable(strict=True)
    x = spread(grid(4, 2), mesh, ROWS)
    rows = x[1:]
    x.to_local().zero_()
    with pytest.raises(RuntimeError, match="Take the view again"):
        rows.mul_(2)
    assert not x.full_tensor().any()


@on_ranks(2)
def test_gradients_pass_through_writes(mesh):
    def gradient(x):
        y = x.requires_grad_() * 1
        first, rest = y[0], y[1:]
        torch._foreach_mul_([first], 3), y.mul_(2), rest.add_(first)
        return torch.autograd.grad(y.sin().sum() + first.sin().sum() + rest.cos().sum(), x)

    dtensor_dispatch.enable(strict=True)
    for _ in range(3):
        assert difference(gradient(spread(grid(4, 2), mesh, ROWS)), gradient(grid(4, 2))) is None


@on_ranks(2)
def test_only_a_read_after_a_write_to_the_base_communicates(mesh):
    dtensor_dispatch.enable(strict=True)
    x = spread(grid(6, 1), mesh, ROWS)
    first, last = x[:4], x[2:]
    with collectives() as issued, replayed(misses=None):
        first.mul_(2), last.add_(1), first.sin(), x.mul_(2), x.add_(1), repr(first)
    assert not issued
    with collectives() as issued:
        with declined("taken again"):
            first.sin()
        with replayed():
            first.sin()
    assert len(issued) == 1


@on_ranks(2)
def test_a_write_goes_back_without_indices_or_a_temporary(mesh):
    dtensor_dispatch.enable(strict=True)
    x = spread(torch.ones(64, 64), mesh, ROWS)
    rows = x[1:]
    rows.mul_(2)
    with torch.profiler.profile(profile_memory=True) as profile:
        rows.mul_(2)
    assert "aten::copy_" in {event.name for event in profile.events()}
    assert max(event.cpu_memory_usage for event in profile.events()) < 64
    assert x.full_tensor()[:, 0].tolist() == [1] + [4] * 63


@on_ranks(2)
def test_a_write_leaves_alone_the_views_that_cannot_show_it(mesh):
    dtensor_dispatch.enable(strict=True)
    x = spread(grid(20, 2), mesh, ROWS)
    rows = [x[index] for index in range(20)]
    with torch.profiler.profile() as profile:
        rows[10 * mesh.get_rank()].zero_()
    assert [event.name for event in profile.events()].count("aten::copy_") == 1 and not copies.real.stale


@on_ranks(2)
def test_a_fused_step_writes_to_gradients_only_if_it_unscales_them(mesh):
    def step(scale):
        weight = torch.nn.Parameter(spread(grid(4, 2), mesh, ROWS))
        weight.grad = spread(grid(4, 2), mesh, WHOLE)
        optimizer = torch.optim.AdamW([weight], fused=True)
        optimizer.grad_scale = scale
        with collectives() as issued:
            optimizer.step()
        return weight.to_local().tolist(), issued, weight.grad.to_local().tolist()

    dtensor_dispatch.enable(strict=True)
    with on_stock():
        expected = step(None)
    assert step(None) == step(None) == expected
    assert step(torch.tensor(2.0))[2] == (grid(4, 2) / 2).tolist()


@on_ranks(2)
def test_a_record_ends_with_its_view(mesh):
    dtensor_dispatch.enable(strict=True)
    gc.disable()
    for _ in range(2):
        x = spread(grid(4, 2), mesh, ROWS)
        row, memory = x[0].detach(), weakref.ref(x.to_local().untyped_storage())
        x.mul_(2)
        assert copies.real.stale
        del x, row
        assert memory() is None and not (copies.real.copies or copies.real.copies_of or copies.real.stale)
    dtensor_dispatch.disable()
    assert not isinstance(DTensor._local_tensor, property)


@on_ranks(2)
def test_a_partial_base_takes_a_write_once(mesh):
    dtensor_dispatch.enable(strict=True)
    assert_as_plain(lambda x: x.t()[1:].fill_(3), mesh, [SUM])


def test_a_box_holds_all_of_its_view():
    generator = torch.Generator().manual_seed(0)

    def below(limit):
        return int(torch.randint(limit, (), generator=generator))

    for _ in range(300):
        whole = torch.zeros([1 + below(4) for _ in range(3)]).permute(torch.randperm(3, generator=generator).tolist())
        view = whole.view(-1) if whole.is_contiguous() and below(2) else whole
        steps = [1 + below(2) for _ in view.shape]
        view = view[tuple(slice(below(n), 1 + below(n), step) for n, step in zip(view.shape, steps, strict=True))]
        inside = whole[boxes.box_around(view.fill_(1), whole)]
        assert inside.sum() == view.numel()
        assert inside.numel() == view.numel() or view.ndim == 1 or 2 in steps


@on_ranks(2)
def test_the_loop_may_start_while_a_view_is_stale(mesh, tmp_path):
    with mock.patch.dict(os.environ, CXX="no-such-compiler", DTENSOR_DISPATCH_CACHE_DIR=str(tmp_path)):
        with pytest.warns(RuntimeWarning):
            assert not dtensor_dispatch.enable()
        x = spread(grid(4, 2), mesh, ROWS)
        row = x[0]
        x.mul_(2)
    assert dtensor_dispatch.enable(strict=True) and torch.equal((row + 1).full_tensor(), grid(4, 2)[0] * 2 + 1)
