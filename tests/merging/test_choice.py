"""Choosing `merge_collectives`."""

import pytest
import torch
import torch.distributed as dist

import dtensor_dispatch
from dtensor_dispatch._merging import choice
from support.merging import WIDTH, Pair, sending
from support.programs import FAKE_MESH, python
from support.ranks import isolated, on_ranks


def step(module):
    module(torch.ones(2, 4, WIDTH, dtype=torch.float64, requires_grad=True)).sum().backward()


@on_ranks(2)
def test_it_is_off_by_default_and_holds_until_it_is_given_again(mesh):
    def check(count):
        with sending(count, mesh):
            step(module)

    module = Pair(mesh, sequence=False).ours
    dtensor_dispatch.enable(strict=True), check(3)
    with dtensor_dispatch.enabled(merge_collectives=True):
        check(2)
    check(3)
    dtensor_dispatch.enable(merge_collectives=True), dtensor_dispatch.enable(corrections=False), check(2)
    dtensor_dispatch.disable(), check(3)
    dtensor_dispatch.enable(), check(3)


@on_ranks(2)
def test_a_backward_after_it_has_ended_is_right(mesh):
    pair = Pair(mesh, sequence=True)

    def program(module, x):
        with dtensor_dispatch.enabled(strict=True, merge_collectives=True):
            result = module(x)
        result.sin().sum().backward()
        return [x.grad]

    pair.check(program, 5)


@pytest.mark.parametrize("merging_comes_first", [True, False])
@on_ranks(2)
def test_ranks_that_chose_differently_get_an_error(mesh, merging_comes_first):
    pair, merges = Pair(mesh, sequence=False), mesh.get_rank() == 0
    dtensor_dispatch.enable(strict=True, merge_collectives=merges)
    if merges == merging_comes_first:
        pair.ours.up.weight + 1
    dist.barrier()
    if merges or merging_comes_first:  # the first rank to use a mesh waits for no one unless it merges
        with pytest.raises(RuntimeError, match=r"chose different.* with merge_collectives"):
            step(pair.ours)


@isolated
def test_a_wrong_value_changes_nothing():
    with pytest.raises(TypeError, match="merge_collectives must be True, False or None, got 'no'"):
        dtensor_dispatch.enable(merge_collectives="no")
    assert not dtensor_dispatch.is_enabled() and not choice.is_on()


@pytest.mark.parametrize(
    ("command", "variable"),
    [(("-m", "dtensor_dispatch", "run", "--merge-collectives"), "0"), ((), "Merge_Collectives, strict")],
    ids=["run", "variable"],
)
def test_it_is_an_option_of_run_and_of_the_variable(tmp_path, command, variable):
    (job := tmp_path / "job.py").write_text(f"{FAKE_MESH}\nfrom {choice.__name__} import is_on\nassert is_on()")
    python(*command, job, DTENSOR_DISPATCH_AUTO=variable)
