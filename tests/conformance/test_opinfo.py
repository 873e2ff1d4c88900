import collections
import functools
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor

import pytest

from .claims import assert_needed
from .harness import check_op, check_stock_fault, op_count
from .stock_faults import STOCK_FAULTS


def workers():
    return ProcessPoolExecutor(min(os.cpu_count(), 2), multiprocessing.get_context("spawn"))


def conform(choose, sample_count):
    total, unexplained, claims = collections.Counter(), [], []
    with workers() as pool:
        indices = choose(range(pool.submit(op_count).result()))
        checked = pool.map(functools.partial(check_op, sample_count=sample_count), indices)
        for name, differences, claimed, counts in checked:
            total += counts
            claims += claimed
            found = [difference.text for difference in differences if not difference.is_stock_fault]
            unexplained += found
            print(found[0][:600] if found else f"{name}: {counts['cases']} cases", flush=True)
    print(f"{len(indices)} ops, {total['hits'] / total['calls']:.1%} of warm calls replayed, {dict(total)}")
    if claims:
        assert_needed(claims=claims)
    assert not unexplained and not [reason for reason in total if "a bug" in reason]
    assert total["hits"] >= 0.9 * total["calls"]


def test_a_seeded_slice():
    conform(lambda indices: random.Random(0).sample(indices, 24), sample_count=1)


def test_each_listed_fault_of_stock_is_still_there():
    with workers() as pool:
        found = dict(zip(STOCK_FAULTS, pool.map(check_stock_fault, STOCK_FAULTS), strict=True))
    assert [one.text for differences in found.values() for one in differences if not one.is_stock_fault] == []
    differing = {name: {difference.variant for difference in differences} for name, differences in found.items()}
    assert differing == {name: set(fault.variants) for name, fault in STOCK_FAULTS.items()}


@pytest.mark.slow
def test_every_op():
    conform(list, sample_count=int(os.environ.get("CONFORMANCE_SAMPLES", "3")))
