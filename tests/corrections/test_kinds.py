"""Each fault is stock's on the versions that it names, and is put right in every way that a program may run."""

import contextlib
import functools
import inspect
import io
import json
import os
import tempfile

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dtensor_dispatch
from dtensor_dispatch._corrections import kinds
from support.dtensors import RELEASE
from support.lockstep import Lockstep
from support.ranks import on_ranks
from support.truth import Verdict, judge, spread

from .faults import FAULTS

SHAPES = sorted({fault.mesh_shape for fault in FAULTS.values()})
VERSION = ".".join(map(str, RELEASE))


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def outcome(fault, function, place):
    """The results, and the operands, which may have been written to."""
    operands = [place(*operand) for operand in fault.operands]
    if not fault.differentiate:
        return function(*operands), operands
    result = function(operands[0].requires_grad_(), *operands[1:])
    return result, torch.autograd.grad(result.sum(), operands[0])


def verdicts(mesh, wrap=lambda function: function, times=1, keep=lambda fault: True):
    """For each fault that stock has on this mesh: the fault, its name, the verdict and what was seen."""
    if mesh.ndim > 1:
        mesh._flatten()
    with Lockstep().watching() as lockstep:
        for name, fault in FAULTS.items():
            if fault.mesh_shape == mesh.shape and VERSION in fault.versions and keep(fault):
                expected = outcome(fault, fault.function, lambda tensor, *_: tensor.clone())
                call = functools.partial(outcome, fault, wrap(fault.function), lambda x, *at: spread(x, mesh, *at))
                for _ in range(times):
                    yield fault, name, *judge(lockstep, call, expected)


def assert_put_right(found):
    results = [(name, verdict, seen, fault.refusal) for fault, name, verdict, seen in found]
    wrong = [result for result in results if not is_as_promised(*result[1:])]
    assert results and not wrong, wrong


def is_as_promised(verdict, seen, refusal):
    return verdict is Verdict.RAISES and refusal in seen if refusal else verdict is Verdict.RIGHT


def test_every_kind_has_a_fault():
    assert {fault.kind for fault in FAULTS.values()} == kinds.ALL - {kinds.Kind.REPEATED_OPERAND}  # only sent twice


@on_ranks(*SHAPES)
def test_stock_still_has_each_fault(mesh):
    mended = [name for _, name, verdict, _ in verdicts(mesh) if verdict is Verdict.RIGHT]
    assert not mended, mended


@on_ranks(*SHAPES)
def test_each_is_listed_under_its_kind(mesh):
    dtensor_dispatch.enable(strict=True)
    for fault, name, *_ in verdicts(mesh, keep=lambda fault: not fault.refusal):
        dtensor_dispatch.report(rank=None, json=True, file=(text := io.StringIO()))
        dtensor_dispatch.reset_stats()
        assert fault.kind.value in {row["fault"] for row in json.loads(text.getvalue())["corrections"]}, name


@pytest.mark.parametrize("way", ["eagerly", "verified", "under a mode"])
@on_ranks(*SHAPES)
def test_each_is_put_right(mesh, way):
    dtensor_dispatch.enable(strict=True, verify=way == "verified")
    with Passing() if way == "under a mode" else contextlib.nullcontext():
        assert_put_right(verdicts(mesh, times=3))
    assert dtensor_dispatch.stats().hits


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(lambda *operands: function(*operands), backend="aot_eager", **options)


@on_ranks(*SHAPES)
def test_each_is_put_right_when_compiled(mesh):
    dtensor_dispatch.enable(strict=True)
    assert_put_right(verdicts(mesh, compiled, times=2, keep=lambda fault: fault.compiles))


@on_ranks(*SHAPES)
def test_each_that_depends_on_sizes_is_put_right_when_they_are_symbols(mesh):
    dtensor_dispatch.enable(strict=True)
    by_size = kinds.Kind.MEAN, kinds.Kind.MISFIT, kinds.Kind.EMPTY_SHARD, kinds.Kind.FLATTENED_GATHER
    dynamic = functools.partial(compiled, dynamic=True)
    assert_put_right(verdicts(mesh, dynamic, keep=lambda fault: fault.compiles and fault.kind in by_size))


@on_ranks(*SHAPES)
def test_each_is_put_right_in_a_frame_that_dynamo_has_given_up_on(mesh):
    def in_compiled_region(function):
        def call(*operands):
            return function(*operands)

        for skipped in filter(inspect.isfunction, (call, inspect.unwrap(function))):
            torch._dynamo.eval_frame.skip_code(skipped.__code__)
        return torch.compile(call, backend="eager")

    dtensor_dispatch.enable(strict=True)
    assert_put_right(verdicts(mesh, in_compiled_region, times=2, keep=lambda fault: fault.compiles))
    dtensor_dispatch.enable(corrections=False)
    convolutions = verdicts(mesh, in_compiled_region, keep=lambda fault: fault.kind is kinds.Kind.CONVOLUTION)
    assert all(verdict is not Verdict.RIGHT for _, _, verdict, _ in convolutions)  # these take torch's own path
    seen = [code() for code in torch._dynamo.convert_frame.input_codes.seen]
    ours = [code for code in seen if code and code.co_filename.startswith(dtensor_dispatch.__path__[0])]
    assert not ours, ours


@on_ranks(*SHAPES)
def test_a_rank_with_no_compiler_keeps_in_step_with_the_others(mesh):
    if mesh.get_rank():
        dtensor_dispatch.enable(strict=True)
    else:
        with tempfile.TemporaryDirectory() as empty, pytest.warns(RuntimeWarning, match="with corrections"):
            os.environ.update(CXX="no-such-compiler", DTENSOR_DISPATCH_CACHE_DIR=empty)
            assert not dtensor_dispatch.enable()
    assert_put_right(verdicts(mesh, times=2))
