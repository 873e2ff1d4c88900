"""An operand that one op needs twice in the same layout is redistributed once."""

import contextlib

import pytest
import torch
from torch.utils._debug_mode import DebugMode

import dtensor_dispatch
from support.dtensors import collectives, describe, on_stock, replayed
from support.ranks import on_ranks
from support.truth import spread
from support.values import ROWS, SUM, WHOLE, grid


def squares_into(total, x, y):
    torch._foreach_addcmul_([total], [x], [x])
    return total


# With the collectives on stock, and with us.
CALLS = [
    (lambda total, x, y: torch.atan2(x, x), 2, 1),
    (lambda total, x, y: torch.atan2(x, x.detach()), 2, 2),
    (lambda total, x, y: torch.cat([y, total, y, y]), 3, 1),
    (lambda total, x, y: torch._foreach_sqrt([x, x]), 2, 1),
    (squares_into, 2, 1),
]


@pytest.mark.parametrize("path", ["loop", "torch's path", "skipped"])
@on_ranks(2)
def test_the_bits_are_stocks(mesh, path):
    def run(call):
        operands = [spread(grid(3, 3).abs(), mesh, placement) for placement in (WHOLE, SUM, ROWS)]
        with collectives() as issued, DebugMode() if path == "torch's path" else contextlib.nullcontext():
            result = call(*operands)
        return describe(result), len(issued)

    dtensor_dispatch.enable(strict=True, skip_corrections=["repeated_operand"] * (path == "skipped"))
    for number, (call, stocks, ours) in enumerate(CALLS):
        with on_stock():
            expected, count = run(call)
        assert count == stocks, number
        assert run(call) == run(call) == (expected, stocks if path == "skipped" else ours), number
        if path == "loop":
            with replayed():
                run(call)
