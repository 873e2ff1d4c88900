import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard, _random

from support.dtensors import GRID, assert_as_stock, declined, put, replayed

pytestmark = pytest.mark.filterwarnings("ignore:DTensor random operators")

CALLS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True),
    "rand_like": torch.rand_like,
    "randn_like": lambda x: torch.randn_like(x, dtype=torch.float64),
    "randint_like": lambda x: torch.randint_like(x, 2, 9),
    "bernoulli": lambda x: torch.bernoulli(x / 16),
    "uniform_": lambda x: x.detach().clone().uniform_(-1, 2),
    "normal_": lambda x: x.detach().clone().normal_(3, 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_numbers_and_generator_state_are_stocks(square, name):
    for placements in ((Shard(0), Shard(1)), (Replicate(), Shard(0))):
        x = put(GRID, square, *placements)

        def run(x=x):
            torch.manual_seed(3)
            return CALLS[name](x), CALLS[name](x), hash(bytes(torch.get_rng_state().tolist()))

        assert_as_stock(run)
        with replayed():
            run()


def test_stocks_warning_comes_from_the_same_module(line):
    x = put(GRID, line, Shard(0))
    torch.rand_like(x)
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="may not have complete support"):
        warnings.filterwarnings("error", module="torch.distributed.tensor._dispatch")
        torch.rand_like(x)


def test_a_tracker_and_a_generator_are_left_to_stock(line):
    x, tracker = put(GRID, line, Shard(0)), mock.Mock()
    tracker._distribute_region.return_value = contextlib.nullcontext()
    x.uniform_()
    with mock.patch.object(_random, "_rng_tracker", tracker), declined("offset"):
        x.uniform_()
    assert tracker._distribute_region.call_count == 1
    with declined("cannot be keyed"):
        x.uniform_(generator=torch.Generator())
