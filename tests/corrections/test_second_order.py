"""Gradients of gradients, through the boundary."""

import pytest
import torch
from torch.autograd.functional import hvp, vhp

from support.merging import WIDTH, Pair, assert_close, enable
from support.ranks import on_ranks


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
