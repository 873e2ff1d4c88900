"""Gradients of gradients, through the boundary."""

import pytest
import torch
from torch.autograd.functional import hvp, vhp
from torch.distributed.tensor import DTensor

from support.merging import WIDTH, Pair, assert_close, enable
from support.ranks import on_ranks
from support.truth import spread
from support.values import ROWS, SUM, grid


@pytest.mark.parametrize("has_compiler", [True, False])
@on_ranks(2)
def test_products_with_the_hessian_of_parallel_layers_are_the_plain_ones(mesh, has_compiler):
    enable(mesh, has_compiler)
    for sequence in (False, True):
        pair, (x, vector) = Pair(mesh, sequence), torch.randn(2, 2, 4, WIDTH, dtype=torch.float64)
        for product in (hvp, vhp) * 2:
            _, got = product(lambda x, pair=pair: (pair.ours(x) + x).sin().sum(), pair.own(x), pair.own(vector))
            _, expected = product(lambda x, pair=pair: (pair.plain(x) + x).sin().sum(), x, vector)
            assert_close([got], [pair.own(expected)])


@pytest.mark.parametrize("has_compiler", [True, False])
@on_ranks(2)
def test_a_penalty_through_a_sum_of_the_ranks_terms(mesh, has_compiler):
    def penalised(x, total):
        [slope] = torch.autograd.grad(total(x.requires_grad_()) ** 2, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    def of_terms(x):
        return DTensor.from_local(x.to_local().sin().sum(), mesh, [SUM]).full_tensor()

    enable(mesh, has_compiler)
    for _ in range(2):
        assert_close(penalised(spread(grid(4), mesh, ROWS), of_terms), penalised(grid(4), lambda x: x.sin().sum()))
