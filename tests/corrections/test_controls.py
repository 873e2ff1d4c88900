"""Turning corrections off, their warning, and their rows in the report."""

import io
import json
import os
import tempfile
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import dtensor_dispatch
from dtensor_dispatch._corrections import kinds
from support.dtensors import RELEASE, collectives, on_stock, replayed
from support.ranks import on_ranks
from support.truth import spread
from support.values import COLUMNS, ROWS, SUM, WHOLE, grid, integers

RIGHT = pytest.approx(41 / 3)


def odd_loss(mesh, loss=F.mse_loss):
    operands = [spread(values, mesh, ROWS) for values in (torch.tensor([1.0, 2.0, 6.0]), torch.zeros(3))]
    return loss(*operands).full_tensor().item()


def filled_sum(mesh):
    return spread(grid(1), mesh, SUM).fill_(4).full_tensor().item()


@pytest.mark.parametrize("has_compiler", [True, False])
@on_ranks(2)
def test_the_argument_holds_until_it_is_given_again(mesh, has_compiler, tmp_path):
    if not has_compiler:
        os.environ.update(CXX="no-such-compiler", DTENSOR_DISPATCH_CACHE_DIR=str(tmp_path))
        warnings.simplefilter("ignore", RuntimeWarning)
    assert filled_sum(mesh) == 8
    assert dtensor_dispatch.enable() == has_compiler
    with dtensor_dispatch.enabled(corrections=False):
        assert filled_sum(mesh) == 8
    assert filled_sum(mesh) == 4
    dtensor_dispatch.enable(corrections=False), dtensor_dispatch.enable()
    assert filled_sum(mesh) == 8 and dtensor_dispatch.is_enabled() == has_compiler
    with dtensor_dispatch.enabled(corrections=True):
        assert filled_sum(mesh) == 4
    dtensor_dispatch.enable()
    assert filled_sum(mesh) == 8
    dtensor_dispatch.disable(), dtensor_dispatch.enable()
    assert filled_sum(mesh) == 4
    with pytest.raises(TypeError, match="corrections must be"):
        dtensor_dispatch.enable(corrections="no")
    assert filled_sum(mesh) == 4
    dtensor_dispatch.disable()
    assert filled_sum(mesh) == 8


@on_ranks(2)
def test_the_environment_overrules_the_argument(mesh):
    os.environ["DTENSOR_DISPATCH_CORRECTIONS"] = "0"
    assert dtensor_dispatch.enable(strict=True, corrections=True) and filled_sum(mesh) == 8


@on_ranks(2)
def test_with_a_correction_skipped_each_line_warns_once_unless_that_is_an_error(mesh):
    dtensor_dispatch.enable(strict=True, skip_corrections="partial_number")
    total = spread(torch.tensor(3.0), mesh, SUM)
    with warnings.catch_warnings(record=True) as caught, collectives() as issued:
        warnings.simplefilter("always")
        for _ in range(3):
            assert total.item() == total.to_local()
            float(total)
        spread(torch.tensor(3.0), mesh, WHOLE).item()
    assert [(one.category, one.filename) for one in caught] == [(dtensor_dispatch.WrongResultWarning, __file__)] * 2
    assert "full_tensor()" in str(caught[0].message) and not issued
    warnings.simplefilter("error", dtensor_dispatch.WrongResultWarning)
    for _ in range(2):
        with pytest.raises(dtensor_dispatch.WrongResultWarning):
            total.item()


LOST_WRITE = pytest.param("lost_write", marks=pytest.mark.skipif(RELEASE < (2, 13), reason="stock raises"))


@pytest.mark.parametrize("name", ["partial", LOST_WRITE, "copied_view"])
@on_ranks(2)
def test_a_skipped_write_does_what_stock_does_and_warns(mesh, name):
    def run():
        if name == "partial":
            return spread(grid(2), mesh, SUM).fill_(4).to_local().tolist()
        x, index, rows = spread(grid(4), mesh, ROWS), spread(integers(3), mesh, WHOLE), spread(grid(1), mesh, WHOLE)
        x.index_copy_(0, index, rows) if name == "lost_write" else x[1:].zero_()
        return x.to_local().tolist()

    expected = run()
    dtensor_dispatch.enable(strict=True, skip_corrections=name)
    with pytest.warns(dtensor_dispatch.WrongResultWarning, match=name):
        assert run() == run() == expected
    dtensor_dispatch.enable(corrections=False)
    kinds.forget()
    warnings.simplefilter("error")
    assert run() == expected


@on_ranks(2)
def test_the_report_lists_what_applied(mesh):
    dtensor_dispatch.enable(strict=True, skip_corrections="partial_number")
    with pytest.warns(dtensor_dispatch.WrongResultWarning):
        filled_sum(mesh), spread(grid(1), mesh, SUM).item()
    text, data = io.StringIO(), io.StringIO()
    dtensor_dispatch.report(rank=None, file=text), dtensor_dispatch.report(rank=None, file=data, json=True)
    assert [(row["op"], row["corrected"]) for row in json.loads(data.getvalue())["corrections"]] == [
        ("aten.fill_.Scalar", True),
        ("aten._local_scalar_dense.default", False),
    ]
    assert "corrected  aten.fill_.Scalar: a partial tensor taken for its value [partial]" in text.getvalue()


@on_ranks(2)
def test_a_graph_on_disk_is_loaded_only_with_the_corrections_that_it_was_traced_with(mesh):
    def compiled_loss():
        torch._dynamo.reset()
        return odd_loss(mesh, torch.compile(lambda x, y: F.mse_loss(x, y)))

    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        stocks = compiled_loss()
        dtensor_dispatch.enable(strict=True)
        assert stocks != RIGHT and compiled_loss() == RIGHT and not counters["aot_autograd"]["autograd_cache_hit"]
        dtensor_dispatch.enable(corrections=False)
        assert compiled_loss() == stocks and counters["aot_autograd"]["autograd_cache_hit"] == 1


@on_ranks(2)
def test_what_stock_gets_right_keeps_its_bits_and_its_collectives(mesh):
    def run():
        x, image = (spread(values, mesh, ROWS).requires_grad_() for values in (grid(6, 5), grid(2, 2, 6)))
        filters = spread(grid(4, 2, 3), mesh, WHOLE).requires_grad_()
        with collectives() as issued:
            convolved = F.conv1d(image, filters, stride=1 if RELEASE >= (2, 13) else 3)  # older ones need the kernel's
            results = [x.mean(), x.amax(0), x.logsumexp(1, True), convolved, x[:, 1:].clone().mul_(2)]
            gradients = torch.autograd.grad([one.sum() for one in results], [x, image, filters])
        return [(one.placements, one.to_local().tolist()) for one in (*results, *gradients)], issued

    dtensor_dispatch.enable(strict=True)
    with on_stock():
        expected = run()
    assert run() == run() == expected


@on_ranks(2)
def test_equal_shares_of_a_cross_entropy_keep_their_bits(mesh):
    def run():
        x = spread(grid(6, 5), mesh, ROWS).requires_grad_()
        loss = F.cross_entropy(x, spread(integers(0, 1, 2, 3, 4, 0), mesh, ROWS))
        return [(one.placements, one.to_local().tolist()) for one in (loss, *torch.autograd.grad(loss, x))]

    expected = run()
    dtensor_dispatch.enable(strict=True)
    assert run() == run() == expected


@on_ranks(2)
def test_adding_to_a_count_sends_nothing_and_rounds_nothing(mesh):
    dtensor_dispatch.enable(strict=True)
    count, seen = spread(integers(3, 5), mesh, SUM), spread(integers(2**40 + 1, 7), mesh, WHOLE)
    with collectives() as issued:
        total = count + seen
    assert not issued and total.full_tensor().tolist() == [2**40 + 4, 12]


@pytest.mark.skipif(RELEASE < (2, 12), reason="index_copy_ has no strategy")
@on_ranks(2)
def test_integers_that_are_written_through_a_partial_copy_stay_integers(mesh):
    dtensor_dispatch.enable(strict=True)
    x, rows = spread(integers(1, 2, 3), mesh, WHOLE), spread(integers(5, 7), mesh, WHOLE)
    x.index_copy_(0, spread(integers(2, 0), mesh, SUM), rows)
    assert x.placements == (WHOLE,) and x.to_local().tolist() == [7, 2, 5]


@pytest.mark.skipif(RELEASE < (2, 13), reason="index_add has no strategy")
@on_ranks(2)
def test_a_tie_is_not_broken_towards_a_partial_result_that_cannot_be_written_to(mesh):
    dtensor_dispatch.enable(strict=True)
    counts = spread(torch.zeros(2), mesh, WHOLE)
    counts = counts.index_add(0, spread(integers(0, 0), mesh, SUM), spread(torch.ones(2), mesh, WHOLE))
    assert counts.masked_fill_(counts == 0, 1).full_tensor().tolist() == [2, 1]


@pytest.mark.skipif(RELEASE >= (2, 14), reason="eye_ rejects a sharded tensor")
@on_ranks(2)
def test_an_identity_matrix_does_not_take_the_layout_of_an_earlier_one(mesh):
    dtensor_dispatch.enable(strict=True)
    tall = spread(torch.zeros(6, 4), mesh, ROWS)
    torch.nn.init.eye_(tall[1:5])
    assert torch.equal(tall.full_tensor()[1:5], torch.eye(4))
    for layout in (ROWS, WHOLE, COLUMNS):
        square = torch.nn.init.eye_(spread(torch.zeros(4, 4), mesh, layout))
        assert square.placements == (layout,) and torch.equal(square.full_tensor(), torch.eye(4))


@on_ranks(2)
def test_a_dynamic_graph_is_traced_again_only_where_a_size_needs_a_correction(mesh):
    dtensor_dispatch.enable(strict=True)
    pick = torch.compile(lambda x, index: x.gather(1, index), backend="aot_eager", dynamic=True)
    for rows, picked, graphs in [(8, 8, 1), (12, 12, 1), (12, 6, 2), (20, 8, 2)]:
        x, index = grid(rows, 3), torch.ones(picked, 7, dtype=torch.int64)
        assert torch.equal(pick(spread(x, mesh, ROWS), spread(index, mesh, ROWS)).full_tensor(), x.gather(1, index))
        assert counters["stats"]["unique_graphs"] == graphs


@on_ranks(2)
def test_calls_next_to_a_fault_stay_as_on_stock(mesh):
    def run():
        flags, norms = spread(grid(8) > 0, mesh, SUM), torch.linalg.vector_norm(spread(grid(4, 3), mesh, ROWS), dim=0)
        source, index = spread(grid(3, 6), mesh, COLUMNS), spread(torch.ones(2, 5, dtype=torch.int64), mesh, COLUMNS)
        with collectives() as issued:
            results = [
                spread(grid(2), mesh, SUM) + spread(integers(1, 7), mesh, WHOLE),
                spread(integers(3, 5), mesh, SUM).sum(),
                spread(torch.tensor([2049.0, 7.3]).half(), mesh, SUM) + torch.tensor(3),
                flags.view(2, 4),
                torch.fill(spread(grid(2), mesh, SUM), 3.0),
                torch.zeros_like(flags, dtype=torch.float32),
                torch.stack([norms, norms]),
                source.gather(0, index),
                source.cumsum(-2),
                torch.squeeze_copy(spread(grid(4, 1), mesh, ROWS)),
            ]
        return [(one.placements, one.to_local().tolist()) for one in results], issued

    expected = run()
    dtensor_dispatch.enable(strict=True)
    assert run() == run() == expected


@on_ranks(2)
def test_a_corrected_decision_is_replayed(mesh):
    dtensor_dispatch.enable(strict=True)
    x = spread(grid(3, 4), mesh, COLUMNS)
    x.logsumexp(0, True)
    with replayed():
        assert x.logsumexp(0, True).placements == (COLUMNS,)
