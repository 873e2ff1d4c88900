"""Choosing corrections by name, and ranks that choose differently."""

import datetime
import io
import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import dtensor_dispatch
from dtensor_dispatch._torch import decisions
from support.dtensors import collectives
from support.ranks import on_ranks
from support.truth import spread
from support.values import ROWS, grid

from .test_controls import RIGHT, filled_sum, odd_loss


def report():
    dtensor_dispatch.report(rank=None, json=True, file=(text := io.StringIO()))
    return json.loads(text.getvalue())


@on_ranks(2)
def test_one_is_turned_off_by_the_name_that_the_report_gives(mesh):
    dtensor_dispatch.enable(strict=True)
    assert filled_sum(mesh) == 4
    [name] = [row["name"] for row in report()["corrections"]]
    for names in (name, [name], f" {name.upper()}, lost-write "):
        with dtensor_dispatch.enabled(skip_corrections=names):
            assert filled_sum(mesh) == 8 and odd_loss(mesh) == RIGHT and name in report()["skipped_corrections"]
        assert filled_sum(mesh) == 4
    os.environ["DTENSOR_DISPATCH_SKIP_CORRECTIONS"] = "mean,tie"
    dtensor_dispatch.enable(corrections=True)
    assert filled_sum(mesh) == 4 and odd_loss(mesh) != RIGHT and report()["skipped_corrections"] == ["mean", "tie"]


@on_ranks(2)
def test_a_wrong_name_changes_nothing(mesh):
    with pytest.raises(ValueError, match=r"skip_corrections names means, but .* mean, "):
        dtensor_dispatch.enable(skip_corrections=["partial", "means"])
    with pytest.raises(TypeError, match="a name or a list of names"):
        dtensor_dispatch.enable(skip_corrections=True)
    with (
        mock.patch.dict(os.environ, DTENSOR_DISPATCH_SKIP_CORRECTIONS="1"),
        pytest.raises(ValueError, match="DTENSOR_DISPATCH_SKIP_CORRECTIONS names 1"),
    ):
        dtensor_dispatch.enable()
    assert not dtensor_dispatch.is_enabled() and filled_sum(mesh) == 8


@pytest.mark.parametrize("choice", [{"corrections": False}, {"skip_corrections": "mean"}], ids=str)
@on_ranks(2)
def test_ranks_that_choose_differently_are_told(mesh, choice):
    x, is_first = spread(grid(4), mesh, ROWS), mesh.get_rank() == 0
    dtensor_dispatch.enable(strict=True, **({} if is_first else choice))
    if is_first:
        x.sin()
    for is_its_turn in (not is_first, is_first):
        dist.barrier()
        if is_its_turn:
            with collectives() as issued, pytest.raises(RuntimeError, match=r"chose different .*skip_corrections"):
                x.softmax(0)
            assert not issued
    dist.barrier()
    dtensor_dispatch.enable(skip_corrections="tie")
    torch.testing.assert_close(x.softmax(0).full_tensor(), grid(4).softmax(0))


@on_ranks(2)
def test_no_one_waits_for_a_rank_that_runs_stock(mesh):
    if mesh.get_rank():
        dtensor_dispatch.enable(strict=True)
    torch.testing.assert_close(spread(grid(4), mesh, ROWS).softmax(0).full_tensor(), grid(4).softmax(0))


@on_ranks(2, 2)
def test_ranks_that_share_no_mesh_may_differ(mesh):
    corrects = mesh.get_coordinate()[0] == 0
    dtensor_dispatch.enable(strict=True, corrections=corrects)
    assert filled_sum(mesh["tp"]) == (4 if corrects else 8)


@on_ranks(2)
def test_a_rank_that_alone_changes_its_choice_is_told_before_that_has_an_effect(mesh):
    dtensor_dispatch.enable(strict=True)
    assert odd_loss(mesh) == RIGHT
    x, store = spread(grid(3), mesh, ROWS), dist.distributed_c10d._get_default_store()
    store.set_timeout(datetime.timedelta(seconds=1))
    if mesh.get_rank() == 0:
        dtensor_dispatch.enable(skip_corrections="mean")
        x.sin()
        with pytest.raises(RuntimeError, match="all on but mean, and another has kept an earlier choice"):
            F.mse_loss(x, x)


@on_ranks(2)
def test_a_new_process_group_on_the_same_store_may_choose_anew(mesh):
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    dtensor_dispatch.enable(strict=True)
    assert filled_sum(mesh) == 4
    with mock.patch.object(decisions, "store_of", return_value=store):  # as under torchrun
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.PrefixStore("again", store), rank=rank, world_size=2)
        dtensor_dispatch.enable(corrections=False)
        assert filled_sum(dist.init_device_mesh("cpu", (2,))) == 8
