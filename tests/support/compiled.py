"""Telling which way a compiled call went."""

import sys
from functools import partial

import pytest
import torch

import aot_glue

TORCH = tuple(map(int, torch.__version__.split(".")[:2]))


def needs_torch(version, feature):
    return pytest.mark.skipif(version > TORCH, reason=f"torch has {feature} from {version[0]}.{version[1]}")


def frames_of(call):
    """The result of `call()`, and the file and name of each Python function that it ran."""
    seen = set()
    sys.setprofile(
        lambda frame, event, _: event == "call" and seen.add((frame.f_code.co_filename, frame.f_code.co_name))
    )
    try:
        return call(), seen
    finally:
        sys.setprofile(None)


def run_on(path, call):
    """Assert that `call()` takes this path, going by the frames that run and not by `explain`."""
    result, frames = frames_of(call)
    names = {name for _, name in frames}
    took = "stock" if "runtime_wrapper" in names else "specialised" if "compile_wrapper" in names else "direct"
    assert took == path and (path == "stock" or any("aot-glue wrapper" in file for file, _ in frames)), (took, names)
    return result


def run_lean_backward(call):
    """Assert that `call()` runs a compiled backward, and not by way of torch's."""
    result, frames = frames_of(call)
    assert any(file.endswith("_training.py") and name == "backward" for file, name in frames)
    assert not {"_backward_impl", "_backward_prologue_functional"} & {name for _, name in frames}
    return result


def same_as_stock(scenario):
    """Run `scenario(compile, run_direct)` on stock and on aot-glue, and return its result, which must be the same.

    On aot-glue, `run_direct(call)` asserts that the call is direct. As a decorator, this binds the name to the result.
    """
    results = []
    for compile, run_direct in ((torch.compile, lambda call: call()), (aot_glue.compile, partial(run_on, "direct"))):
        torch._dynamo.reset()
        results.append(scenario(compile, run_direct))
    assert _plain(results[1]) == _plain(results[0])
    return results[1]


def _plain(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def paths(compiled):
    return [explanation.path for explanation in aot_glue.explain(compiled)]


def warm(function, *args, backend="aot_eager", **options):
    """Most tests skip Inductor, whose C++ builds take seconds. The wrapper around the graph is the same."""
    compiled = aot_glue.compile(function, backend=backend, **options)
    compiled(*args)
    return compiled
