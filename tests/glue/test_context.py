"""What torch's entry does around a graph is done by the direct entry, or left to torch."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch._C._dynamo import eval_frame as native
from torch._dynamo import eval_frame
from torch._dynamo.mutation_guard import GenerationTracker
from torch._dynamo.utils import counters
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import aot_glue
from support.compiled import needs_torch, paths, run_on, same_as_stock, warm
from support.ranks import on_ranks

X = torch.arange(4.0)


def marked(x):
    """One more when it is compiled than when it is not."""
    return x + torch.compiler.is_dynamo_compiling()


def warmed(compile, run_direct, function=marked, **options):
    compiled = compile(function, backend="aot_eager", **options)
    compiled(X)
    run_direct(lambda: compiled(X))
    return compiled


def test_each_call_starts_one_step():
    @same_as_stock
    def steps(compile, run_direct):
        compiled, seen = warmed(compile, run_direct), []
        for x in (X, X.double(), X, X.double()):
            before = GenerationTracker.generation
            compiled(x)
            seen.append(GenerationTracker.generation - before)
        return seen

    assert steps == [1] * 4


@contextlib.contextmanager
def guard_hook(hook):
    native.set_guard_complete_hook(hook)
    try:
        yield
    finally:
        assert native.set_guard_complete_hook(None) is hook


def test_the_guard_hook_sees_each_lookup_once():
    @same_as_stock
    def hits(compile, run_direct):
        compiled, seen = warmed(compile, run_direct), []
        with guard_hook(lambda hit: seen.append(hit) or hit):
            for x in (X, X.double(), X):
                compiled(x)
        run_direct(lambda: compiled(X))
        return seen

    assert hits == [True, False, True]


def test_no_thread_misses_the_guard_hook():
    compiled, seen, interval = warm(marked, X), [], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with guard_hook(lambda hit: seen.append(hit) or hit), ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: [compiled(X) for _ in range(500)], range(4)))
            assert "collectives" in aot_glue.explain(compiled)[0].reason
    finally:
        sys.setswitchinterval(interval)
    assert len(seen) == 2000


@on_ranks(2)
def test_all_ranks_recompile_when_one_does(mesh):
    compiled = warm(marked, X)
    run_on("direct", lambda: compiled(X))
    torch.compiler.set_enable_guard_collectives(True)
    x = X.double() if dist.get_rank() else X
    assert_close(compiled(x), x + 1)
    assert counters["stats"]["unique_graphs"] == 2


@needs_torch((2, 12), "a bytecode debugger")
def test_the_bytecode_debugger_sees_each_call():
    @same_as_stock
    def names(compile, run_direct):
        compiled, seen = warmed(compile, run_direct), []
        native.set_bytecode_debugger_callback(lambda code: seen.append(code.co_name))
        try:
            compiled(X)
        finally:
            native.set_bytecode_debugger_callback(None)
        return seen

    assert names == ["marked"]


def test_fx_tracing_is_refused_or_runs_the_plain_function():
    @same_as_stock
    def result(compile, run_direct):
        compiled, seen = warmed(compile, run_direct), []

        def trace():
            torch.fx.symbolic_trace(lambda x: seen.append(compiled(X)) or x)

        with pytest.raises(RuntimeError, match="symbolically trace"):
            trace()
        with torch._dynamo.config.patch(error_on_nested_fx_trace=False):
            trace()
        return [*seen, run_direct(lambda: compiled(X))]

    assert_close(result, [X, X + 1])


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_tracing_is_refused():
    @same_as_stock
    def message(compile, run_direct):
        # With no tensor among the inputs, no guard notices the tracer.
        compiled = compile(lambda: torch.ones(4) * 2, backend="aot_eager")
        compiled()
        with pytest.raises(RuntimeError) as error:
            torch.jit.trace(lambda x: x + compiled(), X)
        run_direct(compiled)
        return str(error.value)

    assert "torch.jit.trace" in message


@contextlib.contextmanager
def inside_a_fake_kernel():
    mode = FakeTensorMode()
    mode.in_kernel_invocation = True
    with tracing(TracingContext(mode)):
        yield


@contextlib.contextmanager
def exporting():
    with pytest.MonkeyPatch.context() as patch, tracing(TracingContext(None)):
        patch.setattr(torch.compiler, "is_exporting", lambda: True)
        yield


@pytest.mark.parametrize(
    "region", [inside_a_fake_kernel, exporting, *filter(None, [vars(eval_frame).get("_use_eager_on_nested_compile")])]
)
def test_the_plain_function_runs_inside_the_compiler(region):
    @same_as_stock
    def results(compile, run_direct):
        compiled = warmed(compile, run_direct)
        with region():
            inside = compiled(X)
        return inside, run_direct(lambda: compiled(X))

    assert_close(results, (X, X + 1))


def test_calls_under_and_after_a_dispatch_mode():
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    @same_as_stock
    def results(compile, run_direct):
        compiled = warmed(compile, run_direct)
        with Passing():
            inside = compiled(X)
        return inside, compiled(X)  # up to 2.13, torch skips the function from then on

    assert_close(results[0], X)


def test_a_call_from_a_skipped_frame_counts_for_fullgraph():
    @same_as_stock
    def result(compile, run_direct):
        compiled = warmed(compile, run_direct)

        def outer(x):
            return compiled(x)

        eval_frame.skip_code(outer.__code__)
        return torch.compile(outer, backend="eager", fullgraph=True)(X)

    assert_close(result, X + 1)


def test_compiled_autograd_surrounds_each_call():
    @same_as_stock
    def enabled(compile, run_direct):
        seen = []

        def compiler(graph, _):
            return lambda *args: seen.append(torch._dynamo.compiled_autograd.compiled_autograd_enabled) or graph(*args)

        with torch._dynamo.config.patch(compiled_autograd=True):
            compiled = compile(marked, backend=torch._dynamo.backends.common.aot_autograd(fw_compiler=compiler))
        for _ in range(3):
            compiled(X)
        return seen

    assert enabled == [True] * 3


def test_a_warm_call_does_not_wait_for_a_compilation():
    compiled, started, finish = warm(marked, X), threading.Event(), threading.Event()

    def slow(graph, _):
        started.set()
        assert finish.wait(60)
        return graph

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(torch.compile(lambda x: x * 2, backend=slow), X)
        assert started.wait(60)
        assert_close(compiled(X), X + 1)
        finish.set()
        other.result()
    assert paths(compiled) == ["direct"]
