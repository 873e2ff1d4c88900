"""The strategy that we come to by pruning, against the one that torch picks from all of them.

The calls are those that OpInfo samples make on plain tensors, forward and backward, with seeded layouts put on their
operands. They are only planned, so no collective runs.
"""

import collections
import contextlib
import functools
import logging
import os
import random
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import dtensor_dispatch
from dispatch.features.test_pruning import random_call, shortlists
from dtensor_dispatch._engine.ops.propagation import ask_torch

from .harness import TooSlow, is_ordinary
from .test_opinfo import workers

SECONDS = 3  # for one call, which torch may otherwise plan for minutes
CALLS_PER_OP = 4
KINDS = {2: ["plain", "plain", "plain", "ordered", "encoded", "strided"], 3: ["plain", "plain", "plain", "encoded"]}


@functools.cache
def set_up():
    from torch.testing._internal.common_methods_invocations import op_db

    def give_up(*_):
        raise TooSlow

    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    signal.signal(signal.SIGVTALRM, give_up)
    dist.init_process_group("fake", rank=5, world_size=8, store=FakeStore())
    dtensor_dispatch.enable(strict=True)
    return op_db, [dist.init_device_mesh("cpu", shape) for shape in [(2, 4), (2, 2, 2)]]


class Calls(TorchDispatchMode):
    """Keeps the last call of each op."""

    def __init__(self):
        super().__init__()
        self.by_op = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if tensors and all(x.layout is torch.strided for x in tensors):
            self.by_op[op] = args, kwargs or {}
        return op(*args, **(kwargs or {}))


def calls_of(info, sample):
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    with Calls() as calls:
        with contextlib.suppress(Exception):
            results = [r for r in tree_leaves(info.op(*args, **kwargs)) if getattr(r, "requires_grad", False)]
            torch.autograd.backward(results, results)
        with contextlib.suppress(Exception), torch.no_grad():
            info.op(*args, **kwargs, out=tree_map_only(torch.Tensor, torch.clone, info.op(*args, **kwargs)))
        with contextlib.suppress(Exception), torch.no_grad():
            info.inplace_variant(*args, **kwargs)
    return [(op, *call) for op, call in calls.by_op.items() if op is not torch.ops.aten.detach.default]


def check_op(index, seed):
    """Return the calls that we plan otherwise than torch, and some counts."""
    op_db, meshes = set_up()
    info, rng, differences = op_db[index], random.Random(f"{seed} {index}"), []
    dtype = next((d for d in (torch.float32, torch.int64, torch.complex64) if info.supports_dtype(d, "cpu")), None)
    with_grad = info.supports_autograd and dtype is not torch.int64
    samples = list(filter(is_ordinary, info.sample_inputs("cpu", dtype, requires_grad=with_grad))) if dtype else []
    calls = calls_of(info, rng.choice(samples)) if samples else []
    with shortlists() as counts:
        for listed in rng.sample(calls, min(CALLS_PER_OP, len(calls))):
            for mesh in meshes:
                call = random_call(*listed, mesh, rng, rng.choice(KINDS[mesh.ndim]))
                try:
                    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
                    expected = ask_torch(call, exhaustive=True)
                except TooSlow:
                    counts["too slow for torch"] += 1
                    break
                finally:
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
                counts[f"{mesh.ndim}-D calls"] += 1
                counts["without a plan"] += expected[0].fallback_reason is not None
                if (got := ask_torch(call)) != expected:
                    differences.append(f"{call.signature.op} on {call.arguments}: {got}, not {expected}")
    return differences, counts


def op_count():
    return len(set_up()[0])


@pytest.mark.slow
def test_every_op():
    total, differences = collections.Counter(), []
    check = functools.partial(check_op, seed=os.environ.get("CONFORMANCE_SEED", "0"))
    with workers() as pool:
        for found, counts in pool.map(check, range(pool.submit(op_count).result())):
            differences += found
            total += counts
    print(dict(total))
    assert not differences and min(total["free"], total["priced"]) > total["3-D calls"] / 10
