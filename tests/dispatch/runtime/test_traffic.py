"""What the report says was sent, and where a backward's collectives are seen to come from."""

import inspect
import io
import json
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor

import dtensor_dispatch
from support.dtensors import RELEASE
from support.merging import WIDTH, Pair, sending, sent_so_far
from support.ranks import on_ranks
from support.training import import_benchmark
from support.truth import spread


def reported(**options):
    dtensor_dispatch.report(rank=None, file=(text := io.StringIO()), **options)
    return json.loads(text.getvalue()) if options else text.getvalue()


def this_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def rows():
    keys = "kind", "backward", "line", "count", "bytes"
    return {tuple(row[key] for key in keys) for row in reported(json=True)["collectives"]}


@on_ranks(2)
def test_each_collective_has_its_kind_count_bytes_and_line(mesh):
    dtensor_dispatch.enable(strict=True)
    weight, before = spread(torch.ones(4, 3), mesh, Shard(0)), sent_so_far(mesh)
    for _ in range(3):
        x, wrapped = DTensor.from_local(torch.ones(2, 3, requires_grad=True), mesh, [Replicate()]), this_line()
        whole, gathered = F.linear(x, weight).full_tensor(), this_line()
        whole.sum().backward()
        _, corrected = spread(torch.ones(()), mesh, Partial()).item(), this_line()
        _, scattered = distribute_tensor(torch.ones(4), mesh, [Shard(0)]), this_line()
        _, compared = torch.equal(weight, weight), this_line()
    assert rows() == {
        ("all_reduce", True, wrapped, 3, 3 * 24),
        ("all_gather", False, gathered, 3, 3 * 16),
        ("all_reduce", False, corrected, 3, 3 * 4),
        ("scatter", False, scattered, 3, 3 * 8),
        ("all_reduce", False, compared, 3, 3 * 8),
    }
    assert sent_so_far(mesh) - before == 15 and "15 collectives of 180 bytes" in reported()
    assert "all_reduce for from_local, in the backward" in reported() and wrapped in reported()
    dtensor_dispatch.reset_stats()
    assert not rows()


@on_ranks(2)
def test_it_says_how_many_merging_would_save(mesh):
    def layers(module):
        module(torch.ones(2, 4, WIDTH, dtype=torch.float64, requires_grad=True)).sum().backward()

    def replicated():
        optimizer.zero_grad()
        model(spread(torch.ones(4, 3), mesh, Shard(0))).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1), optimizer.step()

    model = distribute_module(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    llama = import_benchmark("transformers_llama")
    modules = [Pair(mesh, sequence).ours for sequence in (False, True)]
    training = llama.Training(llama.tensor_parallel(mesh))
    is_replayed = RELEASE > (2, 11)  # there a correction runs the clipping, and its saving is not counted
    for step in (lambda: layers(modules[0]), lambda: layers(modules[1]), *[replicated] * is_replayed, training):
        dtensor_dispatch.enable(strict=True, merge_collectives=False)
        dtensor_dispatch.reset_stats()
        step(), step()
        facts = reported(json=True)
        count, saving = sum(row["count"] for row in facts["collectives"]), facts["mergeable_collectives"]
        assert saving and f"would save about {saving}" in reported()
        dtensor_dispatch.enable(merge_collectives=True)
        dtensor_dispatch.reset_stats()
        with sending(count - saving, mesh):
            step(), step()
        assert "would save" not in reported()
    assert all("modeling_llama.py" in line for _, _, line, *_ in rows())


@on_ranks(2)
def test_a_stack_taken_in_a_backwards_collective_leads_to_the_forward(mesh):
    """NCCL's flight recorder keeps such a stack."""

    def kernel(keys, *args):
        stacks.append(
            [f"{one.filename}:{one.lineno}" for one in traceback.extract_stack() if "of this line" in one.name]
        )
        return op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args)

    dtensor_dispatch.enable(strict=True)
    stacks, op = [], torch.ops._c10d_functional.all_reduce.default
    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        library.impl("all_reduce", kernel, "BackendSelect", with_keyset=True)
        for _ in range(3):
            x, wrapped = DTensor.from_local(torch.ones(2, 4, requires_grad=True), mesh, [Replicate()]), this_line()
            x.backward(spread(torch.ones(2, 4), mesh, Partial()))
            assert stacks.pop() == [wrapped]
        for attempt in range(4):  # the first has torch's nodes, and the last a tape
            x = spread(torch.ones(2, 4), mesh, Replicate()).requires_grad_()
            result, normalised = F.layer_norm(x, [4]), this_line()
            result.backward(spread(torch.ones(2, 4), mesh, Partial()))
            assert stacks.pop() == [normalised] or not attempt


@on_ranks(2)
def test_no_saving_is_claimed_unless_something_was_served(mesh):
    x = spread(torch.ones(2), mesh, Partial())
    dtensor_dispatch.enable(strict=True)
    x.sin()
    assert reported(json=True)["estimated_seconds_saved"] == 0 and "no time was saved" in reported()
    x.sin()
    assert reported(json=True)["estimated_seconds_saved"] > 0 and "a rough estimate" in reported()


@pytest.mark.skipif(RELEASE not in ((2, 13), (2, 16)), reason="FSDP2's stand-ins are for other releases")
@on_ranks(2)
def test_the_work_of_fsdp2_counts_as_served(mesh):
    dtensor_dispatch.enable(strict=True)
    model = fully_shard(nn.Linear(4, 4), mesh=mesh)
    dtensor_dispatch.reset_stats()
    model(torch.ones(2, 4))
    facts = reported(json=True)
    assert facts["estimated_seconds_saved"] > 0 < facts["fsdp_calls"]
    assert f"{facts['fsdp_calls']} calls of FSDP2's were served" in reported()


@on_ranks(2)
def test_the_check_of_from_local_is_counted(mesh):
    dtensor_dispatch.enable(strict=True)
    with sending(3, mesh):
        _, line = DTensor.from_local(torch.ones(3), mesh, [Replicate()], run_check=True), this_line()
    assert rows() == {("all_gather", False, line, 2, 0), ("broadcast", False, line, 1, 12)}
