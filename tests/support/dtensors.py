"""Making DTensors, and comparing what we do with them against stock."""

import contextlib
import itertools
from unittest import mock

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.distributed.tensor.placement_types import _StridedShard

import dtensor_dispatch
from dtensor_dispatch._corrections import switch as corrections
from dtensor_dispatch._corrections import ties
from dtensor_dispatch._corrections.features import CANDIDATES
from dtensor_dispatch._engine import lru
from dtensor_dispatch._patching.fingerprint import locate
from dtensor_dispatch._runtime.switch import state

RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])
GRID = torch.arange(16.0).view(4, 4)


def put(tensor, mesh, *placements):
    """`tensor` as a DTensor, without communication. A partial one holds another term on each rank."""
    whole = [Replicate() if placement.is_partial() else placement for placement in placements]
    local = distribute_tensor(tensor.detach().clone(), mesh, whole, src_data_rank=None).to_local()
    for placement, index in zip(placements, mesh.get_coordinate(), strict=True):
        if placement.is_partial() and local.dtype is not torch.bool:
            local = local + index
    stride = torch.empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=stride)


def layouts(mesh, ndim, partial=True, strided=False):
    choices = [Replicate(), *map(Shard, range(ndim))] + [Partial()] * partial
    return list(itertools.product(choices + [_StridedShard(0, split_factor=2)] * strided, repeat=mesh.ndim))


@contextlib.contextmanager
def on_stock():
    """Run on torch's own path, with its caches empty, and keep our plans."""
    was_on, corrected = state.on, state.corrects
    if was_on:
        state.native.switch(False, False)
        state.installer.undo()
    with mock.patch.object(lru, "clearers", []):
        corrections.undo()
        _clear_sharding_prop_cache()
    # Stock breaks some ties by the hash seed. To be compared with corrected calls, it breaks them as those do.
    in_one_order = mock.patch.object(*locate(CANDIDATES), staticmethod(ties.in_one_order(getattr(*locate(CANDIDATES)))))
    try:
        with in_one_order if corrected is not None else contextlib.nullcontext():
            yield
    finally:
        if corrected is not None:
            with mock.patch.object(lru, "clearers", []):
                corrections.installer.install()
                _clear_sharding_prop_cache()
        if was_on:
            state.installer.install()
            state.native.switch(True, state.verify)


@contextlib.contextmanager
def replayed(misses=0):
    """Assert that the block ran on the fast path alone. `misses` may be None for any number."""
    dtensor_dispatch.reset_stats()
    yield
    stats = dtensor_dispatch.stats()
    assert stats.hits + stats.misses > 0 and not stats.fallbacks and misses in (None, stats.misses), stats


@contextlib.contextmanager
def collectives():
    """Yield a list of the collectives issued: each one's name, input shape, and other arguments, such as the group."""
    seen = []

    def recording(op):
        def kernel(keys, tensor, *args, **kwargs):
            kind = tensor.itemsize if args[0] in ("max", "min") else tensor.dtype  # we send those as integers
            seen.append((op.name(), tuple(tensor.shape), kind, args))
            return op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), tensor, *args, **kwargs)

        return kernel

    # Below the Python key, where a dispatch mode would have sent the call to stock.
    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        for name in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"):
            op = getattr(torch.ops._c10d_functional, name).default
            library.impl(name, recording(op), "BackendSelect", with_keyset=True)
        yield seen


def describe(value, values=True):
    """Everything that a user could tell two results apart by, in a form that compares with ==."""
    if isinstance(value, list | tuple):
        return [describe(item, values) for item in value]
    if not isinstance(value, torch.Tensor):
        return repr(value) if values else type(value)
    tracked = value.requires_grad or isinstance(value, DTensor)
    facts = {
        "type": type(value),
        "meta": (tuple(value.shape), value.stride(), value.storage_offset(), value.dtype),
        "autograd": (value.requires_grad, type(value.grad_fn).__name__, tracked and value._is_view()),
    }
    if isinstance(value, DTensor):
        spec, local = value._spec, describe(value._local_tensor, values)
        meta = tuple(spec.shape), tuple(spec.stride), spec.tensor_meta.dtype
        # A mask equals only itself.
        placements = tuple(repr(one) if hasattr(one, "mask_buffer") else one for one in spec.placements)
        return facts | {"spec": (placements, spec.shard_order, meta), "local": {**local, "autograd": None}}
    data = value.trigger_wait() if isinstance(value, AsyncCollectiveTensor) else value
    return facts | {"data": repr(data.detach().clone().tolist()) if values else None}


def outcome(run, values=True):
    """What `run` returns or raises, and the collectives that it issues."""
    with collectives() as issued:
        try:
            result = run()
        except Exception as error:
            result = error
    return type(result) if isinstance(result, Exception) else describe(result, values), issued


def first_difference(ours, stock, path=""):
    if type(ours) is type(stock) and isinstance(ours, list | tuple | dict) and len(ours) == len(stock):
        for key in ours if isinstance(ours, dict) else range(len(ours)):
            if ours[key] != stock[key] and isinstance(ours[key], list | tuple | dict):
                return first_difference(ours[key], stock[key], f"{path}[{key!r}]")
    return f"at {path or 'the top'} we give {ours}, and stock gives {stock}"


def agrees_with_stock(run, times=2, values=True, note=None, compared=lambda facts: facts):
    """Assert that we do what stock does, be that to raise. Return the class of its exception, or None.

    Two sides that both raise have compared nothing, so the caller must see to it that enough calls ran.
    """
    with on_stock():
        expected = outcome(run, values)
    for _ in range(times):
        got = outcome(run, values)
        if (compared(got[0]), got[1]) != (compared(expected[0]), expected[1]):
            raise AssertionError(f"{note}: {first_difference(got, expected)}")
    return expected[0] if isinstance(expected[0], type) and issubclass(expected[0], Exception) else None


def assert_as_stock(run, times=2, values=True, note=None, raises=None):
    """Both sides must give the same result, or with `raises`, the same exception of that class."""
    raised = agrees_with_stock(run, times, values, note)
    if raised and not raises:
        run()  # for its traceback
    assert issubclass(raised, raises) if raised and raises else raised is raises, f"{note}: {raised}, not {raises}"


def counts():
    """Hits, misses and fallbacks since the last call of this."""
    stats = dtensor_dispatch.stats()
    dtensor_dispatch.reset_stats()
    return stats.hits, stats.misses, sum(stats.fallbacks.values())


@contextlib.contextmanager
def declined(reason):
    """Assert that a call in the block went to stock, and for a reason with these words."""
    dtensor_dispatch.reset_stats()
    yield
    fallbacks = dtensor_dispatch.stats().fallbacks
    assert any(reason in given for _, given in fallbacks), fallbacks


UNPLANNED = "aten.uniform_.default", "an argument is symbolic, or of a type that plans cannot be keyed on"


def unplanned(x):
    """A call that falls back, under that name and reason. It overwrites `x`."""
    return x.uniform_(generator=torch.Generator())


def assert_equals_plain(got, expected):
    meta = got._spec.tensor_meta
    assert (meta.dtype, meta.shape) == (got.dtype, got.shape) == (expected.dtype, expected.shape)
    torch.testing.assert_close(got.full_tensor(), expected)
