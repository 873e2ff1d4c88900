"""torch's OpInfo samples as DTensors, with us and on stock.

One process plays the last of two ranks, whose shard is the short one. Its peer is taken to
hold the same data, so collectives have fixed results and an error on one rank hangs no one.
"""

import collections
import contextlib
import functools
import itertools
import logging
import random
import signal
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves, tree_map_only

import dtensor_dispatch
from support.dtensors import describe, first_difference, on_stock, put
from support.fused import COMPOSITE_OPS, hits, without_graph

from .stock_faults import STOCK_FAULTS, is_stock_fault

STOCK_SECONDS = 1.5  # torch plans some ops by trying each layout on their decomposition, which can take minutes
LARGEST = 2000
MIRRORED = {
    "all_reduce": lambda x, op, *_: x * 2 if op == "sum" else x.clone(),
    "all_gather_into_tensor": lambda x, *_: torch.cat([x, x]) if x.dim() else torch.stack([x, x]),
    "reduce_scatter_tensor": lambda x, *_: x.chunk(2)[-1].clone(),
}
issued = []


class Difference(NamedTuple):
    variant: str
    text: str
    is_stock_fault: bool


class TooSlow(BaseException):
    pass


@functools.cache
def set_up():
    from torch.testing._internal.common_methods_invocations import op_db

    def mirror(name, tensor, *args):
        issued.append((name, tuple(tensor.shape), args))
        return MIRRORED[name](tensor.contiguous(), *args)

    def give_up(*_):
        raise TooSlow

    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    signal.signal(signal.SIGVTALRM, give_up)
    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    library = torch.library.Library("_c10d_functional", "IMPL")
    for name in MIRRORED:
        library.impl(name, functools.partial(mirror, name), "BackendSelect")
    dtensor_dispatch.enable(strict=True, corrections=False)
    return op_db, dist.init_device_mesh("cpu", (2,)), library


def placement_for(tensor, layout):
    if layout == "partial" and tensor.is_floating_point():
        return Partial()
    dims = [dim for dim, size in enumerate(tensor.shape) if size % 2 == (layout == "uneven")]
    return Shard(dims[0]) if dims and layout in ("sharded", "uneven") else Replicate()


def variants(info):
    def backward(args, kwargs):
        leaves = [x.requires_grad_() for x in tree_leaves(args[0]) if isinstance(x, DTensor) and x.is_floating_point()]
        results = [r for r in tree_leaves(info.op(*args, **kwargs)) if getattr(r, "requires_grad", False)]
        return torch.autograd.grad(results, leaves, [torch.ones_like(r) for r in results], allow_unused=True)

    def out(args, kwargs):
        return info.op(*args, **kwargs, out=tree_map_only(torch.Tensor, torch.zeros_like, info.op(*args, **kwargs)))

    yield "forward", lambda args, kwargs: info.op(*args, **kwargs)
    if info.supports_autograd:
        yield "backward", backward
    if info.inplace_variant:
        yield "in-place", lambda args, kwargs: info.inplace_variant(*args, **kwargs)
    if info.supports_out:
        yield "out", out


def observe(call, sample, layout, mesh, values):
    wrap = functools.partial(tree_map_only, torch.Tensor, lambda x: put(x, mesh, placement_for(x, layout)))
    args, kwargs = wrap((sample.input, *sample.args)), wrap(sample.kwargs)
    dtensor_dispatch.reset_stats()
    issued.clear()
    torch.manual_seed(0)
    try:
        results = tree_leaves(call(args, kwargs))
    except Exception as error:
        return type(error), issued.copy()
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    outputs = [x for x in results if isinstance(x, torch.Tensor)]
    aliasing = [[(a is b, torch._C._is_alias_of(a, b)) for b in inputs] for a in outputs]
    return describe(results, values), describe(inputs, values), aliasing, [x._version for x in inputs], issued.copy()


@contextlib.contextmanager
def time_limit(seconds=STOCK_SECONDS):
    """The signal may come as torch enters or leaves a mode of fake tensors, which must not then stay on."""
    depth = torch._C._len_torch_dispatch_stack()
    with torch._C._PreserveDispatchKeyGuard(), torch.set_grad_enabled(torch.is_grad_enabled()):
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            while torch._C._len_torch_dispatch_stack() > depth:
                torch._C._pop_torch_dispatch_stack(None)


def check_op(index, sample_count, keep=lambda sample: True):
    """Return the op's name, how it differs from stock, and some counts."""
    op_db, mesh, _ = set_up()
    info, differences, counts = op_db[index], [], collections.Counter()
    dtype = next((d for d in (torch.float32, torch.int64, torch.complex64) if info.supports_dtype(d, "cpu")), None)
    samples = (
        [sample for sample in info.sample_inputs("cpu", dtype) if is_ordinary(sample) and keep(sample)] if dtype else []
    )
    samples = random.Random(index).sample(samples, min(sample_count, len(samples)))
    layouts, values = ("replicated", "sharded", "uneven", "partial"), "empty" not in info.name
    # Its backward can read memory that was never written, on both sides. This has torch fill such memory.
    torch.use_deterministic_algorithms(info.name == "nn.functional.rrelu")
    for sample, (variant, call), layout in itertools.product(samples, variants(info), layouts):
        run = functools.partial(observe, call, sample, layout, mesh, values)
        try:
            with on_stock(), time_limit():
                expected = run()
        except TooSlow:
            counts["ops too slow on stock"] += 1
            break
        for phase in ("cold", "warm", "with a backward's tape"):
            if phase not in ("cold", "warm") and "composite backward" not in hits():
                break
            got, wanted = run(), expected
            if COMPOSITE_OPS & hits().keys():  # whose graph is shorter
                got, wanted = (without_graph(list(side)) for side in (got, expected))
            if got != wanted:
                text = f"{info.full_name} {variant}, {layout}, {phase}: {first_difference(got, wanted)}"
                differences.append(Difference(variant, text, is_stock_fault(info.full_name, variant, sample)))
        counts["cases"] += 1
        if not isinstance(expected[0], type):
            stats = dtensor_dispatch.stats()
            counts.update(hits=stats.hits, calls=stats.hits + stats.misses + sum(stats.fallbacks.values()))
            for (_, reason), count in stats.fallbacks.items():
                counts[f"fallback: {reason}"] += count
    return info.full_name, differences, counts


def check_stock_fault(name):
    """How a few of the samples that `stock_faults.py` lists for this op differ from stock."""
    [index] = [index for index, info in enumerate(set_up()[0]) if info.full_name == name]
    return check_op(index, 6, STOCK_FAULTS[name].has_sample)[1]


def is_ordinary(sample):
    tensors = [x for x in tree_leaves((sample.input, sample.args, sample.kwargs)) if isinstance(x, torch.Tensor)]
    return tensors and all(x.layout is torch.strided and x.numel() <= LARGEST for x in tensors)


def op_count():
    return len(set_up()[0])
