"""Each call counts once, as what it was."""

import functools
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, _random
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import dtensor_dispatch
from support.dtensors import GRID, RELEASE, UNPLANNED, counts, declined, put, unplanned

HIT, MISS, FALLBACK = (1, 0, 0), (0, 1, 0), (0, 0, 1)


@pytest.fixture(autouse=True)
def empty_cache():
    dtensor_dispatch.clear_cache()


def counted(call):
    counts()
    call()
    return counts()


def runs_dtensors_python(call):
    files = set()
    sys.setprofile(lambda frame, event, _: event == "call" and files.add(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(None)
    return any("distributed/tensor" in file for file in files)


@pytest.mark.parametrize(
    "move, is_priced",
    [
        (lambda x: x.redistribute(placements=[Replicate()]), False),
        (lambda x: x.full_tensor(), False),
        (lambda x: x.softmax(0), RELEASE > (2, 13)),  # later rules offer several ways, and torch picks by cost
    ],
    ids=["redistribute", "full_tensor", "op"],
)
def test_a_redistribution_at_a_new_size_is_a_resized_hit_unless_torch_prices_it(line, move, is_priced):
    for rows in (6, 10, 14):
        call = functools.partial(move, DTensor.from_local(torch.ones(rows, 3), line, [Shard(0)]))
        counts()
        call()
        is_resized = rows > 6 and not is_priced
        assert dtensor_dispatch.stats().resized == is_resized and counts() == (HIT if is_resized else MISS)
        assert not runs_dtensors_python(call) and counts() == HIT


def test_its_backward_is_one_too(line):
    for rows in (6, 10):
        x = DTensor.from_local(torch.ones(rows, 3), line).requires_grad_()
        moved = x.redistribute(line, [Shard(0)])
        call = functools.partial(torch.autograd.grad, moved, x, moved.detach(), retain_graph=True)
        assert [counted(call), counted(call)] == [HIT if rows > 6 else MISS, HIT]


def test_wrapping_at_a_new_size_is_a_hit_because_torch_is_not_asked(line):
    DTensor.from_local(torch.ones(6, 3), line, [Shard(0)])
    call = functools.partial(DTensor.from_local, torch.ones(10, 3), line, [Shard(0)])
    counts()
    assert not runs_dtensors_python(call) and counts() == HIT


def test_a_redistribution_that_torch_carries_out_is_no_hit(line):
    x = DTensor.from_local(torch.ones(3, 2), line, [Partial()], shape=(4, 2), stride=(2, 1))
    assert [counted(lambda: x.redistribute(line, [Replicate()])) for _ in range(2)] == [FALLBACK] * 2


def test_a_composite_is_one_call(line):
    with torch.inference_mode():
        x = put(GRID.view(2, 2, 4), line, Replicate())
        weight, call = put(GRID, line, Shard(0)), lambda: F.linear(x, weight)
        assert [counted(call), counted(call)] == [MISS, HIT]
        assert [counted(lambda: F.alpha_dropout(x, 0.5, True)) for _ in range(2)] == [MISS, HIT]
        with mock.patch.object(_random, "_rng_tracker", mock.MagicMock(distribute_region_enabled=False)):
            assert [counted(lambda: F.alpha_dropout(x, 0.5, True)) for _ in range(2)] == [FALLBACK] * 2


def test_waiting_for_a_local_tensor_is_part_of_the_op(line):
    def pending():
        return put(GRID, line, Partial()).redistribute(line, [Replicate()], async_op=True)

    pending().neg()
    assert counted(pending().neg) == HIT
    assert counted(functools.partial(unplanned, pending())) == FALLBACK
    assert counted(pending().to_local().neg) == HIT


def test_a_subclass_of_dtensor_is_counted(line):
    class Mine(DTensor):
        pass

    x = put(GRID, line, Shard(0))
    assert counted(Mine(x._local_tensor, x._spec, requires_grad=False).neg) == FALLBACK


class PassesOn(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


class StandsAside(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return NotImplemented if DTensor in types else op(*args, **(kwargs or {}))


class Answers(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return args[0] * -1


def test_an_op_under_modes(line):
    x = put(GRID, line, Shard(0))
    with PassesOn():
        assert [counted(x.neg), counted(x.neg)] == [MISS, HIT]
        with PassesOn():
            assert counted(x.neg) == HIT
        unplanned(x)
        assert dtensor_dispatch.stats().fallbacks == {UNPLANNED: 1}
    for mode in (StandsAside, Answers):
        with mode():
            assert counted(x.neg) == FALLBACK
            with declined(f"is active: {mode.__name__}"):
                x.neg()


def test_selective_checkpointing(line):
    def block(local):
        return DTensor.from_local(local, line, [Partial()]).neg().redistribute(line, [Replicate()]).to_local()

    def step():
        contexts = functools.partial(create_selective_checkpoint_contexts, [])
        loss = checkpoint(block, GRID.clone().requires_grad_(), use_reentrant=False, context_fn=contexts).sum()
        forward = counts()
        loss.backward()
        return forward, dtensor_dispatch.stats()

    step()
    counts()
    forward, backward = step()
    assert forward == (4, 0, 0) and (backward.hits, backward.misses, backward.fallbacks) == (4, 0, {})


def test_a_reference_from_before_enable_is_counted(line):
    dtensor_dispatch.disable()
    early = DTensor.from_local
    dtensor_dispatch.enable()
    assert counted(lambda: early(GRID, line)) == FALLBACK
    dtensor_dispatch.disable()
    assert counted(lambda: early(GRID, line)) == (0, 0, 0)
