"""FSDP2 with our stand-ins does what it does on stock."""

import contextlib
import copy
import functools
import gc
import json
import sys
import types
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.overrides import BaseTorchFunctionMode
from torch.profiler import ExecutionTraceObserver, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import dtensor_dispatch
from dtensor_dispatch._features import fsdp as feature
from dtensor_dispatch._features.fsdp import names as fsdp
from dtensor_dispatch._features.fsdp.stand_ins import installed
from dtensor_dispatch._patching.fingerprint import stored_at
from support.dtensors import RELEASE, assert_as_stock, on_stock
from support.fsdp import Box, Model, batch, make_model, step, train
from support.ranks import on_ranks
from support.subclasses import Scaled

STAND_INS = {one.name.removeprefix("FSDP2: "): one for one in feature.FEATURES if one.replaces}
# Those written for another release also run on this one, if torch's code for them is the same.
IN_THIS_RELEASE = {name for name, one in STAND_INS.items() if not one.changed(one.replaces + one.mirrors)}
BEHIND_A_SHORTCUT = {"disabling Dynamo", "finding a hook"} if sys.version_info[:2] != (3, 11) else set()
HALF = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@contextlib.contextmanager
def served(expected=IN_THIS_RELEASE, note=None, never=()):
    for stand_in in installed.values():
        stand_in.served = 0
    yield
    names = {name for name, stand_in in installed.items() if stand_in.served}
    assert names >= IN_THIS_RELEASE & set(expected) - BEHIND_A_SHORTCUT and not names & set(never), (note, names)


def is_on():
    return vars(fsdp.groups)["record_function"] is not torch.profiler.record_function


def accumulate(switch):
    def each_step(model, index):
        getattr(model, switch)(False)
        first = step(model)
        getattr(model, switch)(True)
        return first, step(model)

    return each_step


def freeze_for_a_step(model, index):
    model.blocks[1].up.requires_grad_(index != 1)
    return step(model)


def infer_between(model, index):
    result = step(model)
    with torch.inference_mode() if index else torch.no_grad():
        inferred = model(batch()).tolist()
    model.reshard()
    return result, inferred


def prefetch(model, index):
    model.blocks[0].set_modules_to_forward_prefetch([model.blocks[1]])
    if index:
        model.unshard(async_op=True)
    return step(model)


def move_storage(model, index):
    """As offloading does, though it would also move the gathered parameter."""
    for parameter in model.blocks[0]._get_fsdp_state()._fsdp_param_group.fsdp_params if index == 2 else ():
        (output,) = parameter.all_gather_outputs
        output.data = torch.zeros_like(output)
        parameter._unsharded_param.data = output[: parameter._orig_size.numel()].view(parameter._orig_size)
    return step(model)


def under_a_default_device(model, index):
    x = batch()
    with torch.device("meta"), served(["gathering", "unsharding"] if is_on() else []):
        loss = model(x).sum()
    loss.backward()
    return loss.detach(), x.grad


def extend(model):
    """With two inputs of different dtypes, so that the group is gathered as bytes."""
    for block in model.blocks:
        block.up.weight = torch.nn.Parameter(Scaled(block.up.weight.detach()))


def tie(model):
    for block in model.blocks:
        block.twin = copy.deepcopy(block.up)
        block.twin.weight, block.twin.bias = block.up.weight, block.up.bias
        block.up.register_forward_hook(lambda _, args, out, block=block: out + block.twin(*args))


def split(mesh, model):
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()}, src_data_rank=None)


def by_columns(parameter):
    return Shard(1) if parameter.shape == (5, 8) else None


def with_keywords(block, x):
    return block(x.detach(), x.cos(), scale=x.sin())


def check_training(cases):
    """Each has the mesh, the options, what a step does, and the stand-ins that may leave all of it to torch."""
    dtensor_dispatch.enable(strict=True)
    for name, (mesh, options, each_step, aside) in cases.items():
        run = functools.partial(train_anew, mesh, options, *filter(None, [each_step]))
        with served(IN_THIS_RELEASE - set(aside), name):
            assert_as_stock(run, times=1, note=name)


@on_ranks(2)
def test_training_is_as_on_stock(mesh):
    cases = {
        "mixed precision": (mesh, {"mp_policy": HALF, "call": with_keywords}, None, []),
        "accumulation": (mesh, {"mp_policy": HALF}, accumulate("set_requires_gradient_sync"), []),
        "kept after backward": (mesh, {}, accumulate("set_reshard_after_backward"), []),
        "kept after forward": (mesh, {"reshard_after_forward": False}, None, []),
        "frozen": (mesh, {"before": lambda model: model.blocks[0].down.requires_grad_(False)}, freeze_for_a_step, []),
        "tied": (mesh, {"before": tie}, None, []),
        "by columns": (mesh, {"shard_placement_fn": by_columns}, None, []),
        "offloaded": (mesh, {"offload_policy": CPUOffloadPolicy(pin_memory=False)}, None, []),
        "checkpointed": (mesh, {"call": functools.partial(checkpoint, use_reentrant=False)}, None, []),
        "keywords": (mesh, {"call": with_keywords}, None, []),
        "nested": (mesh, {"mp_policy": HALF, "call": lambda block, x: block(x, Box(x * 2))}, None, []),
        "inference": (mesh, {}, infer_between, []),
        "prefetched": (mesh, {}, prefetch, []),
        "by columns, in half precision": (mesh, {"shard_placement_fn": by_columns, "mp_policy": HALF}, None, []),
        "half gradients": (mesh, {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}, None, []),
        "a default device": (mesh, {}, under_a_default_device, []),
        "extended": (mesh, {"before": extend}, None, ["wrapping"]),
        "moved storage": (mesh, {}, move_storage, []),
    }
    check_training(cases)


@on_ranks(2, 2)
def test_training_on_four_ranks_is_as_on_stock(mesh):
    line, world = mesh["dp"], dist.init_device_mesh("cpu", (4,))
    cases = {
        "plain": (world, {}, None, []),
        "HSDP": (mesh, {}, None, []),
        "over TP": (line, {"before": functools.partial(split, mesh["tp"])}, None, []),
        "accumulation under HSDP": (mesh, {}, accumulate("set_requires_all_reduce"), []),
        "resharded to fewer ranks": (world, {"reshard_after_forward": 2}, None, []),
    }
    check_training(cases)


def train_anew(mesh, options, *each_step):
    return train(make_model(mesh, **options), *each_step)


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


def of_fsdp(names):
    found = sorted(name for name in names if name.lower().startswith("fsdp"))
    assert any("post_backward_reduce" in name for name in found), found
    return found


def profiled(model):
    with profile() as profiler:
        step(model)
    return of_fsdp(event.name for event in profiler.events())


def profiled_from_the_middle(model):
    profiler = profile()
    with model.blocks[0].up.register_forward_hook(lambda *_: profiler.start()):
        step(model)
    profiler.stop()
    return of_fsdp(event.name for event in profiler.events())


def traced(path, model):
    observer = ExecutionTraceObserver().register_callback(str(path))
    observer.start()
    step(model)
    observer.unregister_callback()
    return of_fsdp(node["name"] for node in json.loads(path.read_text())["nodes"])


def under_a_mode(model):
    with Watcher() as watcher:
        step(model)
    return watcher.seen


def compiled_by_block(model):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    backend = CompileCounter()
    model.zero_grad()  # a gradient that is added to another is not wrapped
    for block in model.blocks:
        block.compile(backend=backend)
    with served(["ranges", "wrapping"] if is_on() else []):
        results = [step(model), step(model)]
    counters = torch._dynamo.utils.counters
    return results, backend.frame_count, backend.op_count, sorted(counters["graph_break"].items()), counters["frames"]


@on_ranks(2)
def test_observers_see_what_they_saw(mesh, tmp_path):
    dtensor_dispatch.enable(strict=True)

    def run(observe):
        model = make_model(mesh, mp_policy=HALF)
        with served(IN_THIS_RELEASE if is_on() else []):
            step(model), step(model)
        return observe(model)

    tracing = functools.partial(traced, tmp_path / f"{dist.get_rank()}.json")
    for observe in (profiled, profiled_from_the_middle, tracing, under_a_mode, compiled_by_block):
        assert_as_stock(functools.partial(run, observe), times=1, note=observe)


def attributes():
    return {name: stored_at(one.replaces[0]) for name, one in STAND_INS.items()}


@contextlib.contextmanager
def counted(owner, name):
    """Someone else's patch, which looks as much like torch's function as it can."""
    inner, calls = getattr(owner, name), []

    @functools.wraps(inner)
    def patch(*args, **kwargs):
        calls.append(name)
        return inner(*args, **kwargs)

    with mock.patch.object(owner, name, patch):
        yield calls


@on_ranks(2)
def test_switching_and_other_peoples_patches(mesh):
    stock, early = attributes(), make_model(mesh)
    step(early)

    dtensor_dispatch.enable(strict=True)
    assert {name for name, value in attributes().items() if value is not stock[name]} == IN_THIS_RELEASE
    assert len(IN_THIS_RELEASE) >= (13 if RELEASE >= (2, 13) else 1)
    late = make_model(mesh)
    for model in (early, late):
        model.zero_grad()
        with served():
            step(model), step(model)

    late.zero_grad()
    parameter = late.blocks[0]._get_fsdp_state()._fsdp_param_group.fsdp_params[0]
    for owner, name in [
        (fsdp.parameters, "alloc_storage"),
        (fsdp.parameters, "free_storage"),
        (fsdp.parameters, "_from_local_no_grad"),
        (fsdp.Parameter, "to_unsharded"),
        (parameter, "to_sharded"),
        (parameter, "alloc_all_gather_outputs"),
        (type(late.head), "__setattr__"),
        (fsdp.copies, "_get_device_handle"),
        (torch, "_foreach_copy_"),
        *[(torch, "_chunk_cat")] * ("copying gradients in" in IN_THIS_RELEASE),
        (torch.ops.fsdp, "split_with_sizes_copy"),
        (torch.ops.fsdp, "all_gather_copy_in"),
        (fsdp.copies, "_get_param_all_gather_inputs"),
    ]:
        with on_stock(), counted(owner, name) as expected:
            step(late), late.zero_grad()
        with counted(owner, name) as calls, served(["ranges"]):
            step(late), late.zero_grad()
        assert calls == expected != [], name

    with counted(fsdp.Parameter, "to_sharded_dtensor") as calls:  # in front of ours
        dtensor_dispatch.disable()
        late.zero_grad()
        with served([], never=STAND_INS):
            step(late)
        assert calls
    fsdp.Parameter.to_sharded_dtensor = stock["wrapping"]
    assert attributes() == stock

    with (
        counted(fsdp.groups.FSDPParamGroup, "_to_sharded"),
        counted(fsdp.parameters, "alloc_storage"),
    ):  # there before us
        theirs = fsdp.groups.FSDPParamGroup._to_sharded
        with dtensor_dispatch.enabled(strict=True), served(["ranges"], never=["resharding", "copying parameters out"]):
            assert fsdp.groups.FSDPParamGroup._to_sharded is theirs and not STAND_INS["resharding"].holds()
            step(late)

    with dtensor_dispatch.enabled(strict=True):
        grouped = Model(lambda block, x: block(x))
        fully_shard(list(grouped.blocks), mesh=mesh), fully_shard(grouped, mesh=mesh)
        with served():
            step(grouped), step(grouped)
        block = weakref.ref(grouped.blocks[0])
        del grouped
        gc.collect()
        assert block() is None


def test_a_kernel_that_is_registered_later_is_called(line):
    model, calls = make_model(line), []

    def copy(gathered, sizes, dim=0, *, out):
        calls.append(sizes)
        torch.split_with_sizes_copy(gathered, sizes, dim, out=out)

    with served():
        step(model), step(model)
    with torch.library._scoped_library("fsdp", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        library.impl("split_with_sizes_copy", copy, "CPU", allow_override=True)
        with served(["ranges"], never=["copying parameters out"]):
            step(model)
    assert calls


@pytest.mark.skipif("a state's type checks" not in IN_THIS_RELEASE, reason="this FSDP2 pauses no type checker")
@pytest.mark.parametrize("is_checking", [False, True])
def test_a_type_checker_is_paused_only_if_it_is_checking(line, monkeypatch, is_checking):
    pause = mock.Mock(side_effect=contextlib.nullcontext)
    model = make_model(line)
    step(model)
    checker = types.SimpleNamespace(is_type_checking=lambda: is_checking, no_typecheck=pause)
    monkeypatch.setitem(sys.modules, "spmd_types", checker)
    monkeypatch.setattr(dist, "_spmd_types_available", True)
    before = installed["a state's type checks"].served
    with BaseTorchFunctionMode() if is_checking else contextlib.nullcontext():  # which is what the checker is
        step(model)
    assert pause.called == is_checking == (installed["a state's type checks"].served == before)
