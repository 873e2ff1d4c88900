"""What autograd can do keeps working, eager and compiled."""

import contextlib
import functools
import logging
import weakref

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import compiled_autograd_tls as tls
from support.backwards import Spy, backward
from support.dtensors import GRID, put
from support.programs import run_code
from support.ranks import on_ranks

grad = torch.autograd.grad
engine = torch.autograd.Variable._execution_engine


@pytest.fixture(autouse=True)
def uninstalled_afterwards():
    yield
    tls.uninstall()
    torch._dynamo.reset()


def some_inputs(x, y):
    (x * y).sum().backward(inputs=[y])
    return x.grad, y.grad


def interior_input(x, y):
    middle = x.sin()
    return grad((middle * y).sum(), middle), grad(y.sum(), middle, allow_unused=True), grad(middle, middle, y)


def double_backward(x, y):
    [first] = grad((x * y).sin().sum(), x, create_graph=True)
    return first, grad(first.sum(), (x, y))


def retained(x, y):
    middle = x * y
    middle.retain_grad()
    middle.sin().sum().backward()
    return middle.grad, x.grad


def checkpointed(reentrant, x, y):
    checkpoint(lambda a: (a * y).sin(), x, use_reentrant=reentrant).sum().backward()
    return x.grad, y.grad


def anomaly_mode(x, y):
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match=r"(?i)nan"):
        (x * 0 - y).sqrt().sum().backward()


def queued_callback(x, y):
    calls, middle = [], x * y
    middle.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(lambda: calls.append(1)))
    middle.sum().backward()
    middle.retain_grad()
    with contextlib.suppress(RuntimeError):
        middle.sum().backward()
    return calls[:1]


def errors(x, y):
    with pytest.raises(RuntimeError, match="appears to not have been used"):
        grad(x.sum(), (x, y))
    with pytest.raises(KeyError, match="from a hook"):
        backward(lambda: {}["from a hook"])
    backward()


FEATURES = [some_inputs, interior_input, double_backward, retained, anomaly_mode, queued_callback, errors]
FEATURES += [functools.partial(checkpointed, True), functools.partial(checkpointed, False)]
FEATURES += [lambda x, y: grad(torch.func.vmap(torch.func.grad(lambda a: (a * y).sin().sum()))(x).sum(), y)]


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_gives_what_stock_does(feature):
    def run():
        return feature(*(torch.tensor(values, requires_grad=True) for values in ([1.0, 2.0], [3.0, 0.5])))

    expected, spy = run(), Spy()
    tls.install()
    assert_close(run(), expected)
    for dynamic in (True, False):
        with tls.enable(spy, dynamic=dynamic):
            assert_close(run(), expected)
    assert spy.threads


def test_inductor_as_the_compiler_compiles_once():
    counters = torch._dynamo.utils.counters
    counters.clear()
    for _ in range(3):
        with tls.enable(torch.compile(options={"size_asserts": True})):
            backward()
    assert counters["compiled_autograd"]["captures"] == counters["stats"]["unique_graphs"] == 1


def test_a_compiler_made_anew_compiles_once_but_different_ones_do_not_mix():
    def compiler_for(log):
        return lambda graph: log.append(1) or graph

    def counting():
        count = 0

        def compiler(graph):
            nonlocal count
            count += 1
            return graph

        return compiler, lambda: count

    logs, counted = ([], []), (counting(), counting())
    for _ in range(3):
        for compiler in (*map(compiler_for, logs), *(pair[0] for pair in counted)):
            with tls.enable(compiler):
                backward()
    assert logs == ([1], [1]) and [count() for _, count in counted] == [1, 1]


def test_compilers_that_are_never_the_same_are_not_all_kept():
    spies = weakref.WeakSet()
    for _ in range(40):
        spies.add(spy := Spy())
        with tls.enable(spy):
            backward()
    assert len(spies) == 16


def test_blocks_nest_and_restore_on_an_error():
    outer, inner, seen = Spy(), Spy(), []
    with tls.enable(outer):
        with pytest.raises(KeyError), tls.enable(inner, dynamic=False):
            assert tls.state() == tls.State(True, inner, False, False, 2)
            with tls.disable():
                backward()
                raise KeyError
        backward(lambda: seen.append(tls.state().in_region))
    assert (len(outer.threads), inner.threads, seen) == (1, [], [True]) and not tls.is_enabled()


def test_torchs_logging_still_works():
    records, logger = [], torch._dynamo.compiled_autograd.verbose_log
    handler = logging.Handler()
    handler.emit = records.append
    torch._logging.set_logs(compiled_autograd_verbose=True)
    logger.addHandler(handler)
    try:
        with tls.enable(Spy()):
            backward()
    finally:
        logger.removeHandler(handler)
        torch._logging.set_logs()
    assert any("Cache miss" in record.getMessage() for record in records)


def test_uninstall_restores_torch_but_not_from_inside_a_block():
    with tls.enable(Spy()), pytest.raises(RuntimeError, match="block is open"):
        backward()
        tls.uninstall()
    tls.uninstall()
    with torch._dynamo.compiled_autograd._enable(spy := Spy()):
        backward()
    assert torch.autograd.Variable._execution_engine is engine and spy.threads


def test_bad_input_is_named(monkeypatch):
    with pytest.raises(TypeError, match=r"must be callable.*'inductor'"):
        tls.enable("inductor")
    with pytest.raises(ValueError, match="positive"):
        tls.set_timeout(0)
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    with pytest.raises(RuntimeError, match=r"untested on torch 2\.99"):
        tls.install()
    assert torch.autograd.Variable._execution_engine is engine


def test_import_changes_nothing():
    code = "import torch; e = torch.autograd.Variable._execution_engine; import compiled_autograd_tls"
    run_code(code, "assert torch.autograd.Variable._execution_engine is e")


@on_ranks(2)
def test_dtensor_and_fsdp(mesh):
    def gradients():
        torch.manual_seed(0)
        x, model = put(GRID, mesh, Shard(0)).requires_grad_(), fully_shard(torch.nn.Linear(4, 4), mesh=mesh)
        (x @ x).sin().full_tensor().sum().backward()
        for _ in range(2):
            model(GRID + mesh.get_local_rank()).sin().sum().backward()
        assert isinstance(model.weight.grad, DTensor)
        return x.grad.full_tensor(), model.weight.grad.full_tensor()

    expected, compilers = gradients(), [Spy(), torch.compile(backend="aot_eager")]
    if torch.__version__ < "2.12":  # Dynamo traces into FSDP2's hooks there, and fails, on stock as well
        compiler = compilers.pop()
        for switch in (torch._dynamo.compiled_autograd._enable, tls.enable):
            with switch(compiler), pytest.raises(AssertionError, match=r"queue_callback.*fullgraph=True"):
                gradients()
    for compiler in compilers:
        with tls.enable(compiler):
            assert_close(gradients(), expected)
