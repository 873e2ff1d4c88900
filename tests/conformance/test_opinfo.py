import collections
import functools
import gc
import os
import random
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.distributed.tensor import Partial

from support.dtensors import on_stock
from support.ranks import forks

from .claims import assert_justified
from .harness import all_ops, check_op, check_stock_fault, observe, op_count, samples_of, set_up, variants
from .stock_faults import STOCK_FAULTS, is_stock_fault


def workers():
    return ProcessPoolExecutor(min(os.cpu_count(), 2), forks(), initializer=gc.freeze)


@pytest.fixture(scope="module")
def pool():
    with workers() as started:
        yield started


def conform(pool, choose, sample_count):
    total, unexplained, claims = collections.Counter(), [], []
    indices = choose(range(pool.submit(op_count).result()))
    checked = pool.map(functools.partial(check_op, sample_count=sample_count), indices)
    for name, differences, claimed, counts in checked:
        total += counts
        claims += claimed
        found = [difference.text for difference in differences if not difference.is_stock_fault]
        unexplained += found
        print(found[0][:600] if found else f"{name}: {counts['cases']} cases", flush=True)
    print(f"{len(indices)} ops, {total['hits'] / total['calls']:.1%} of warm calls replayed, {dict(total)}")
    assert not unexplained and not [reason for reason in total if "a bug" in reason]
    assert total["hits"] >= 0.9 * total["calls"]
    if claims:
        assert_justified(claims=claims)


def test_a_seeded_slice(pool):
    conform(pool, lambda indices: random.Random(0).sample(indices, 24), sample_count=1)


def test_each_listed_fault_of_stock_is_still_there(pool):
    found = dict(zip(STOCK_FAULTS, pool.map(check_stock_fault, STOCK_FAULTS), strict=True))
    assert [one.text for differences in found.values() for one in differences if not one.is_stock_fault] == []
    differing = {name: {difference.variant for difference in differences} for name, differences in found.items()}
    assert differing == {name: set(fault.variants) for name, fault in STOCK_FAULTS.items()}


def excuses(name, variant):
    """Whether a listed call is excused as it is, and with each of some other differences added."""
    (mesh, _), [info] = set_up(), [info for info in all_ops() if info.full_name == name]
    sample = next(one for one in samples_of(info) if STOCK_FAULTS[name].has_sample(one) and one.input.numel() > 1)
    call = dict(variants(info))[variant]
    with on_stock():
        stock = observe(call, sample, "replicated", mesh, True)
    ours = [result], inputs, aliasing, versions, issued = observe(call, sample, "replicated", mesh, True)
    assert ours != stock
    changed = {
        "values": result | {"local": result["local"] | {"data": "[]"}},
        "placements": result | {"spec": ((Partial(),), *result["spec"][1:])},
        "dtype": result | {"meta": (*result["meta"][:-1], torch.float64)},
    }
    accounts = {what: ([one], *ours[1:]) for what, one in changed.items()} | {
        "nothing": ours,
        "an operand": ([result], [*inputs[:-1], changed["values"]], aliasing, versions, issued),
        "versions": ([result], inputs, aliasing, [version + 1 for version in versions], issued),
        "collectives": ([result], inputs, aliasing, versions, [*issued, ("all_reduce", (), ())]),
        "an error": (RuntimeError, issued),
    }
    return [what for what, account in accounts.items() if is_stock_fault(name, variant, sample, account, stock)]


@pytest.mark.parametrize(("name", "variant"), [("squeeze", "in-place"), ("__rmatmul__", "forward")])
def test_a_listed_fault_excuses_no_other_difference(pool, name, variant):
    if name not in STOCK_FAULTS:
        pytest.skip("this torch does not have the fault")
    assert pool.submit(excuses, name, variant).result() == ["nothing"]


@pytest.mark.slow
def test_every_op(pool):
    conform(pool, list, sample_count=int(os.environ.get("CONFORMANCE_SAMPLES", "3")))
