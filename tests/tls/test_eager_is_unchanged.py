"""With the package installed, nothing that watches an eager backward can tell."""

import contextlib
import logging
import re
import threading
import warnings

import pytest
import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge, register_multi_grad_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import compiled_autograd_tls as tls
from support.backwards import Spy, backward_in_progress


@pytest.fixture(autouse=True)
def uninstalled_afterwards():
    yield
    tls.uninstall()


@pytest.fixture
def no_other_threads(monkeypatch):
    """Earlier tests may have left some."""
    monkeypatch.setattr(threading, "active_count", lambda: 1)


def assert_same_as_stock(run):
    expected = run()
    tls.install()
    assert run() == expected
    return expected


def run_backward(*args, **kwargs):
    return torch.autograd.Variable._execution_engine.run_backward(*args, **kwargs)


def hooked(x):
    root = x * 2
    root.register_hook(lambda grad: grad + 1)
    root.register_hook(lambda grad: grad * 3)
    root.retain_grad()
    return [root]


def changed_view(x):
    base = x.repeat(2)
    root = base[:3]
    base.mul_(3)
    return [root]


class Subclass(torch.Tensor):
    pass


ROOTS = {
    "plain": lambda x: [x * 2],
    "two": lambda x: [x * 2, x.sin()],
    "leaf": lambda x: [x],
    "edge": lambda x: [get_gradient_edge(x * 2)],
    "second output": lambda x: [x.repeat(2).chunk(2)[1]],
    "hooked": hooked,
    "changed view": changed_view,
    "subclass": lambda x: [(x * 2).as_subclass(Subclass)],
    "checkpointed": lambda x: [checkpoint(torch.sin, x, use_reentrant=False)],
}
CALLS = {
    "backward": lambda roots, seeds, x: torch.autograd.backward(roots, seeds) or x.grad,
    "inputs": lambda roots, seeds, x: torch.autograd.backward(roots, seeds, inputs=[x]) or x.grad,
    "grad": lambda roots, seeds, x: torch.autograd.grad(roots, x, seeds)[0],
    "grad of root": lambda roots, seeds, x: torch.autograd.grad(roots, roots, seeds)[0],
    "keywords": lambda roots, seeds, x: run_backward(
        tensors=tuple(roots), grad_tensors=tuple(seeds), keep_graph=False, create_graph=False, inputs=(x,)
    )[0],
}


@contextlib.contextmanager
def profiler(seen, roots):
    with torch.autograd.profiler.profile() as profile:
        yield
    seen += [event.name for event in profile.function_events]


@contextlib.contextmanager
def function_mode(seen, roots):
    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ != "__set__":  # torch resets the hooks of a changed view for whoever looks first
                seen.append(function)
            return function(*args, **(kwargs or {}))

    with Mode():
        yield


@contextlib.contextmanager
def dispatch_mode_in_anomaly_mode(seen, roots):
    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    with torch.autograd.set_detect_anomaly(True), Mode():
        yield


@contextlib.contextmanager
def execution_order(seen, roots):
    def ask(_):
        if not seen:  # the engine can answer only in its first node
            seen.extend(node.name() for node in torch._C._current_graph_task_execution_order())

    for root in roots:
        (root.node if isinstance(root, GradientEdge) else get_gradient_edge(root).node).register_prehook(ask)
    with torch.autograd.set_multithreading_enabled(False):
        yield


@contextlib.contextmanager
def sequence_numbers(seen, roots):
    before = torch.autograd._get_sequence_nr()
    yield
    seen.append(torch.autograd._get_sequence_nr() - before)


@contextlib.contextmanager
def created_nodes(seen, roots):
    if not hasattr(torch.autograd.graph, "node_creation_hook"):
        pytest.skip("this torch has no node-creation hooks")
    with torch.autograd.graph.node_creation_hook(lambda node: seen.append(node.name())):
        yield


@contextlib.contextmanager
def autograd_log(seen, roots):
    logger, handler = torch.autograd.graph.log, logging.Handler()
    handler.emit = lambda record: seen.append(re.sub("0x[0-9a-f]+", "", record.getMessage()))
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def observe(observer, make_roots, call):
    x, seen = torch.tensor([1.0, 2.0, 3.0], requires_grad=True), []
    roots = make_roots(x)
    seeds = [torch.ones(3) for _ in roots]
    with observer(seen, roots):
        grad = call(roots, seeds, x)
    return seen, grad.tolist()


OBSERVERS_OF_NODES = [profiler, dispatch_mode_in_anomaly_mode, execution_order]


@pytest.mark.usefixtures("no_other_threads")
@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize(
    "observer", [*OBSERVERS_OF_NODES, function_mode, sequence_numbers, created_nodes, autograd_log]
)
def test_an_observer_sees_what_it_sees_on_stock(observer, root):
    assert_same_as_stock(lambda: {name: observe(observer, ROOTS[root], call) for name, call in CALLS.items()})


@pytest.mark.parametrize("observer", OBSERVERS_OF_NODES)
def test_other_threads_do_not_change_what_an_observer_sees(observer, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    assert_same_as_stock(lambda: [observe(observer, root, CALLS["backward"]) for root in ROOTS.values()])


def test_a_nested_backward_gains_no_node():
    def reentrant(x):
        return [checkpoint(lambda a: checkpoint(torch.sin, a, use_reentrant=True).cos(), x, use_reentrant=True)]

    assert_same_as_stock(lambda: observe(profiler, reentrant, CALLS["backward"]))


@pytest.mark.parametrize("call", ["backward", "grad"])
def test_anomaly_mode_blames_the_users_node(call):
    def run():
        x = torch.ones(3, requires_grad=True)
        with warnings.catch_warnings(record=True) as caught, torch.autograd.set_detect_anomaly(True):
            warnings.simplefilter("always")
            with pytest.raises(RuntimeError, match="'MulBackward0' returned nan") as error:
                CALLS[call]([x * 2], [torch.full((3,), torch.nan)], x)
        return [str(message).splitlines()[0] for message in (error.value, *(warning.message for warning in caught))]

    assert_same_as_stock(run)


@pytest.mark.parametrize("beside", [contextlib.nullcontext, backward_in_progress])
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(
    "free", [lambda root: setattr(root, "data", torch.empty(1)), lambda root: root.untyped_storage().resize_(0)]
)
def test_the_data_of_a_root_may_be_freed(free, accumulate, beside):
    def run():
        x = torch.ones(3, requires_grad=True)
        root = x * 2
        free(root)
        with beside():
            grads = run_backward((root,), (torch.arange(3.0),), False, False, (x,), True, accumulate)
        return (x.grad if accumulate else grads[0]).tolist()

    assert assert_same_as_stock(run) == [0, 2, 4]


def test_hooks_on_the_root_see_what_they_see_on_stock():
    def run():
        x, unused, seen = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True), []
        root, seed = x * 2, torch.ones(3)
        register_multi_grad_hook([root, x], lambda grads: seen.append([grad is None for grad in grads]))
        root.register_hook(lambda grad: seen.append((grad is seed, len(root._backward_hooks))))
        root.register_hook(lambda _: seen.append(torch._C._will_engine_execute_node(root.grad_fn)))
        root.backward(seed, retain_graph=True)
        torch.autograd.grad(root, unused, seed, allow_unused=True)
        return seen, len(root._backward_hooks)

    assert_same_as_stock(run)


def test_a_root_keeps_no_hook_for_compiled_autograd_to_find():
    tls.install()
    x, spy = torch.ones(3, requires_grad=True), Spy()
    for eager_calls in (0, 3):
        root = x.sin().sum()
        for _ in range(eager_calls):
            root.backward(retain_graph=True)
        x.grad = None
        with tls.enable(spy):
            root.backward()
    assert spy.compilations == 1 and len(spy.threads) == 2


BAD_CALLS = [
    lambda root, seed, x: run_backward([root], (seed,), False, False, (x,)),
    lambda root, seed, x: run_backward((root,), [seed], False, False, (x,)),
    lambda root, seed, x: run_backward((root,), (seed,), False, False, [x]),
    lambda root, seed, x: run_backward((root,), (seed,), False, False, None),
    lambda root, seed, x: run_backward((root, root), (seed,), False, False, (), True, True),
    lambda root, seed, x: run_backward((root, 1), (seed, seed), False, False, (x,)),
    lambda root, seed, x: run_backward((root, seed), (seed, seed), False, False, (x,)),
    lambda root, seed, x: run_backward((root,), (None,), False, False, (x,)),
    lambda root, seed, x: run_backward((root,), (seed[:2],), False, False, (x,)),
]


@pytest.mark.parametrize(
    "block", [contextlib.nullcontext, backward_in_progress, lambda: tls.enable(Spy(), dynamic=False)]
)
def test_bad_arguments_get_the_errors_of_stock(block):
    def messages():
        for call in BAD_CALLS:
            x = torch.ones(3, requires_grad=True)
            with pytest.raises(RuntimeError) as error:
                call(x * 2, torch.ones(3), x)
            yield str(error.value)

    expected = list(messages())
    tls.install()
    with block():
        assert list(messages()) == expected
