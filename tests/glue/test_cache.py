"""The direct entry runs the graph that Dynamo would, and none that Dynamo has dropped or passed over."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch._C._dynamo import eval_frame as native
from torch._dynamo import eval_frame
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.convert_frame import register_bytecode_hook
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.utils import counters
from torch.testing import assert_close

import aot_glue
from support.compiled import needs_torch, paths, run_on, same_as_stock, warm

X = torch.arange(4.0)


def numbering():
    """A backend whose graphs add 100 times their number to the result, so a value tells which one ran."""
    graphs = []

    def compiler(graph, _):
        graphs.append(graph)
        offset = 100 * len(graphs)
        return lambda *args: [result + offset for result in graph(*args)]

    return aot_autograd(fw_compiler=compiler)


@contextlib.contextmanager
def keeping_bytecode():
    kept = []
    with register_bytecode_hook(lambda _, code: kept.append(code)):
        yield kept


def test_a_graph_that_dynamo_invalidated_is_not_entered():
    def function(x, config):
        return x * config.factor

    with keeping_bytecode() as kept:
        config = type("Config", (), {"factor": 2})()
        compiled = warm(function, X, config)
        run_on("direct", lambda: compiled(X, config))
    entries = eval_frame._debug_get_cache_entry_list(function)
    kept += [entries, entries[0].guard_manager]
    # What Dynamo does when a guarded class dies. A real death shows only if a new class gets the same address.
    [invalidate] = [
        record.func
        for finalizer, record in weakref.finalize._registry.items()
        if record.weakref() is type(config) and finalizer.alive
    ][-1:]
    invalidate()
    assert_close(compiled(X, config), X * 2)
    assert counters["stats"]["unique_graphs"] == 2
    run_on("direct", lambda: compiled(X, config))


@pytest.mark.parametrize(
    "drop",
    [
        eval_frame.remove_from_cache,
        lambda function: native.reset_code(function.__code__),
        lambda _: torch._dynamo.reset_code_caches(),
        lambda _: [torch._dynamo.reset() for _ in range(2)],
    ],
    ids=["remove_from_cache", "reset_code", "reset_code_caches", "reset"],
)
def test_a_cleared_cache_is_noticed_while_its_parts_are_kept(drop):
    @same_as_stock
    def results(compile, run_direct):
        def function(x):
            return x * 2

        compiled, seen = compile(function, backend=numbering()), []
        with keeping_bytecode() as kept:
            for _ in range(3):
                seen += [compiled(X), run_direct(lambda: compiled(X))]
                kept.append(eval_frame._debug_get_cache_entry_list(function))
                drop(function)
        return seen

    assert [int(result[0]) for result in results] == [100, 100, 200, 200, 300, 300]


def test_a_dropped_graph_is_freed():
    def function(x):
        return x * 2

    compiled = warm(function, X)
    run_on("direct", lambda: compiled(X))
    eval_frame.remove_from_cache(function)
    gc.collect()
    assert not [name for name in globals() if "_direct_" in name] and paths(compiled) == []


def test_a_function_marked_as_skipped_runs_eagerly():
    @same_as_stock
    def result(compile, run_direct):
        compiled = compile(lambda x: x * 2, backend=numbering())
        compiled(X)
        run_direct(lambda: compiled(X))
        torch._dynamo.decorators.skip(compiled)
        return compiled(X)

    assert_close(result, X * 2)


def test_code_that_dynamo_gave_up_on_runs_eagerly():
    @same_as_stock
    def result(compile, run_direct):
        def function(x):
            return x * 2

        backend = numbering()
        compiled, other = compile(function, backend=backend), compile(function, backend=backend)
        compiled(X)
        run_direct(lambda: compiled(X))
        with torch._dynamo.config.patch(disable=True):
            other(X.double())
        return compiled(X), compiled(X)

    assert_close(result, (X * 2, X * 2))


def test_cached_graphs_still_run_past_the_recompile_limit():
    @same_as_stock
    def results(compile, run_direct):
        compiled = compile(lambda x: x * 2, backend=numbering())
        with torch._dynamo.config.patch(recompile_limit=1):
            return [compiled(X), compiled(X.double()), compiled(X), run_direct(lambda: compiled(X))]

    assert [int(result[0]) for result in results] == [100, 0, 100, 100]


def test_precompiled_code_goes_first(monkeypatch):
    @same_as_stock
    def results(compile, run_direct):
        def function(x):
            return x * 2

        compiled = compile(function, backend=numbering())
        compiled(X)
        run_direct(lambda: compiled(X))
        # As a package does, which also puts its graphs among the globals.
        native._load_precompile_entry(function.__code__, GuardManagerWrapper(), (lambda x: x + 7).__code__)
        with monkeypatch.context() as patch:
            patch.setitem(globals(), "__compiled_fn_loaded", None)
            seen = [compiled(X), compiled(X)]
            native._reset_precompile_entries(function.__code__)
        return [*seen, compiled(X), run_direct(lambda: compiled(X))]

    assert [int(result[0]) for result in results] == [7, 7, 100, 100]


def rows(count, dynamic=None):
    x = torch.zeros(count)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    return x


@pytest.mark.parametrize("recent_first", [True, False], indirect=True)
def test_the_order_of_entries_whose_guards_overlap(recent_first):
    @same_as_stock
    def results(compile, run_direct):
        def function(x, y):
            return x.sum() + y.sum()

        backend = numbering()
        one, other = (compile(function, backend=backend, dynamic=False) for _ in range(2))
        one(rows(5, dynamic=True), rows(3))
        other(rows(3), rows(5, dynamic=True))
        # Only the first graph takes (7, 3), only the second takes (3, 7), and both take (3, 3).
        calls = [(one, 3, 3), (one, 7, 3), (other, 3, 3), (other, 3, 7), (one, 3, 3)]
        return [int(run_direct(lambda: call(rows(x), rows(y)))) for call, x, y in calls]  # noqa: B023

    assert results == ([200, 100, 100, 200, 200] if recent_first else [100, 100, 100, 200, 100])


@pytest.fixture
def recent_first(request):
    native._set_lru_cache(request.param)
    yield request.param
    native._set_lru_cache(True)


def test_a_newer_entry_with_a_graph_break_goes_first():
    @same_as_stock
    def result(compile, run_direct):
        def function(x):
            y = x * 2
            if split:
                torch._dynamo.graph_break()
            return y * 3

        def all_but_split(guards):
            return ["split" not in guard.name for guard in guards]

        # The first graph accepts only four rows. The second accepts any number.
        split, backend = False, numbering()
        compiled = compile(function, backend=lambda *args: backend(*args), options={"guard_filter_fn": all_but_split})
        compiled(rows(4))
        run_direct(lambda: compiled(rows(4)))
        split = True
        compiled(rows(5))
        return compiled(rows(4))

    assert int(result[0]) == 200 * 3 + 300


def test_an_entry_of_another_backend_is_not_entered():
    def function(x):
        return x + 1

    torch.compile(function, backend=aot_glue.backend)(X)
    compiled = warm(function, X, backend="inductor")
    run_on("direct", lambda: compiled(X))
    assert counters["stats"]["unique_graphs"] == 2 and paths(compiled) == ["direct"]


@needs_torch((2, 13), "the option `isolate_recompiles`")
def test_isolated_regions_keep_their_own_graphs():
    @same_as_stock
    def results(compile, run_direct):
        def function(x):
            return x * 2

        backend = numbering()
        both = [compile(function, backend=backend, isolate_recompiles=True) for _ in range(2)]
        return [compiled(X) for compiled in both] + [run_direct(lambda: compiled(X)) for compiled in both]  # noqa: B023

    assert [int(result[0]) for result in results] == [100, 200, 100, 200]
