"""Corrections at the edges: half precision, large counts and empty arguments."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import dtensor_dispatch
from support.dtensors import RELEASE, assert_as_stock, collectives, on_stock
from support.ranks import on_ranks
from support.truth import difference, spread
from support.values import COLUMNS, ROWS, WHOLE, grid, integers


def with_gradient(loss, x, *others):
    result = loss(x.requires_grad_(), *others)
    return result, *torch.autograd.grad(result, x)


@on_ranks(2)
def test_a_half_precision_mean_neither_overflows_nor_vanishes(mesh):
    dtensor_dispatch.enable(strict=True)
    for loss, dtype, rows in ((F.mse_loss, torch.half, 301), (F.huber_loss, torch.bfloat16, 300)):
        x, y = torch.full((rows, 300), 20.0, dtype=dtype), torch.zeros(rows, 300, dtype=dtype)
        got = with_gradient(loss, spread(x, mesh, ROWS), spread(y, mesh, ROWS))
        for ours, exact in zip(got, with_gradient(loss, x.double(), y.double()), strict=True):
            torch.testing.assert_close(ours.full_tensor().double(), exact, rtol=2e-2, atol=0)


@on_ranks(2)
def test_a_mean_of_fewer_rows_than_ranks(mesh):
    dtensor_dispatch.enable(strict=True)
    got = with_gradient(F.mse_loss, spread(grid(1, 3), mesh, ROWS), spread(torch.zeros(1, 3), mesh, ROWS))
    assert difference(got, with_gradient(F.mse_loss, grid(1, 3), torch.zeros(1, 3))) is None


@pytest.mark.skipif(RELEASE >= (2, 14), reason="torch weighs the ranks itself")
@on_ranks(2)
def test_more_targets_than_half_precision_can_count(mesh):
    dtensor_dispatch.enable(strict=True)
    x, targets = torch.full((80_000, 2), -0.5, dtype=torch.half), torch.zeros(80_000, dtype=torch.int64)
    targets[:10_000] = -100
    assert F.nll_loss(spread(x, mesh, ROWS), spread(targets, mesh, ROWS)).full_tensor() == pytest.approx(0.5, rel=1e-2)


@on_ranks(2)
def test_a_padded_cross_entropy_and_its_gradient_send_no_more_than_stock(mesh):
    def run():
        operands = spread(grid(4, 3), mesh, ROWS), spread(integers(0, -100, 1, 2), mesh, ROWS)
        with collectives() as issued:
            return with_gradient(F.cross_entropy, *operands), [(name, shape, dtype) for name, shape, dtype, _ in issued]

    dtensor_dispatch.enable(strict=True)
    with on_stock():
        _, on_stock_sent = run()
    for got, sent in (run(), run()):
        assert sent == on_stock_sent != []
        assert difference(got, with_gradient(F.cross_entropy, grid(4, 3), integers(0, -100, 1, 2))) is None


@on_ranks(2)
def test_an_empty_list_of_dimensions_means_what_it_does_for_plain_tensors(mesh):
    dtensor_dispatch.enable(strict=True)
    for shape, layout in itertools.product(((1, 1), (4, 1), (4, 3)), (WHOLE, ROWS)):
        for function in (torch.sum, torch.amax, *[torch.squeeze] * (RELEASE >= (2, 12))):
            found = difference(function(spread(grid(*shape), mesh, layout), ()), function(grid(*shape), ()))
            assert found is None, (function, shape, layout, found)


@on_ranks(2)
def test_a_running_sum_of_one_element_stays_sharded_as_on_stock(mesh):
    dtensor_dispatch.enable(strict=True)
    for length in (1, 2, 1, 3):
        values = torch.arange(3.0 * length).view(3, length)
        x = spread(values, mesh, COLUMNS)
        assert not difference(x.cumsum(-1), values.cumsum(-1))
        if length == 1:
            assert_as_stock(lambda x=x: x.cumsum(-1))
