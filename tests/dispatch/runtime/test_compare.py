"""`compare`, apart from how fast anything is."""

import io

import pytest
import torch

import dtensor_dispatch
from dtensor_dispatch._corrections import kinds
from dtensor_dispatch._merging import choice
from dtensor_dispatch._runtime.switch import state
from support.merging import WIDTH, Pair, merge
from support.ranks import isolated, on_ranks


def switches():
    return dtensor_dispatch.is_enabled(), kinds.chosen, choice.is_on(), state.verify, state.wanted


@pytest.mark.parametrize("before", ["off", "on", "one rank has no compiler"])
@on_ranks(2)
def test_both_sides_run_in_turn_and_the_switch_is_restored(mesh, before):
    def step():
        seen.append(choice.is_on())
        module(torch.ones(2, 4, WIDTH, dtype=torch.float64, requires_grad=True)).sum().backward()

    module, seen, text = Pair(mesh, sequence=False).ours, [], io.StringIO()
    if before == "on":
        dtensor_dispatch.enable(strict=True, verify=True, skip_corrections="tie")
    elif before != "off":
        merge(mesh, first_has_compiler=False)
    was = switches()
    result = dtensor_dispatch.compare(step, rounds=2, steps=1, merge_collectives=True, file=text)
    assert seen == ([False] * 4 + [True] * 4) * 2 and result.calls == 16
    assert switches() == was or before == "one rank has no compiler"  # which has found one meanwhile
    assert (result.stock_collectives, result.collectives) == (3, 2)
    assert 0 < result.spread[0] <= result.speedup <= result.spread[1] and result.seconds > 0 < result.stock_seconds
    assert ("really runs now, 16 times" in text.getvalue() and str(result) in text.getvalue()) != mesh.get_rank()
    dtensor_dispatch.report(rank=None, file=(text := io.StringIO()))
    assert text.getvalue().splitlines()[1] == f"  measured by compare(): {result}"


@pytest.mark.parametrize("calls", [1, 9])
@isolated
def test_a_step_that_raises_leaves_the_switch_as_it_was(calls):
    dtensor_dispatch.enable(strict=True, corrections=False)
    was, left = switches(), [None] * calls
    with pytest.raises(IndexError):
        dtensor_dispatch.compare(left.pop, merge_collectives=True)
    assert switches() == was


@pytest.mark.parametrize(
    ("step", "options", "words"),
    [
        (None, {}, "takes a function"),
        (pytest.fail, {"steps": 0}, "steps must"),
        (pytest.fail, {"rounds": 1.5}, "rounds"),
    ],
)
def test_bad_arguments_run_nothing(step, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        dtensor_dispatch.compare(step, **options)
