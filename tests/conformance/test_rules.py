"""Each decision, corrected where need be, gives what plain tensors do."""

import collections
import functools
import random

import pytest

from support.dtensors import RELEASE

from .rules import check_op, op_names
from .test_opinfo import workers


def conform(choose, call_count, corrections=True):
    total, found = collections.Counter(), {}
    with workers() as pool:
        names = choose(pool.submit(op_names).result())
        check = functools.partial(check_op, call_count=call_count, corrections=corrections)
        for name, (faults, counts) in zip(names, pool.map(check, names), strict=True):
            total += counts
            found |= {name: faults[0]} if faults else {}
    print(f"{len(names)} ops, {dict(total)}")
    assert total["decisions"] > 5 * len(names)
    return found


def test_a_seeded_slice():
    assert not conform(lambda names: random.Random(0).sample(names, 16), call_count=4)


def test_it_finds_what_stock_gets_wrong():
    names = ["add", "nn.functional.threshold" if RELEASE >= (2, 12) else "cumsum"]  # 2.11 has no `threshold`
    assert list(conform(lambda _: names, call_count=100, corrections=False)) == names


@pytest.mark.slow
def test_every_op():
    assert not conform(list, call_count=24)
