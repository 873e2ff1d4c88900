"""compiled-autograd-tls where all eager backwards share one thread, the device's."""

import contextlib
import functools
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import compiled_autograd_tls as tls
from compiled_autograd_tls import _eager, _torch, _window
from support.backwards import Spy, await_condition, await_event, backward, backward_in_progress, concurrently
from support.devices import on_device

OFF = tls.State(enabled=False, compiler=None, dynamic=False, in_region=False, depth=0)


def install():
    tls.install()
    tls.set_timeout(20)


def compiled_backward(where, during=None):
    with torch.enable_grad(), tls.enable(spy := Spy()):
        backward(during, device=where)
    assert spy.threads == [threading.get_ident()]


def eager_backward(where, during=None):
    with torch.enable_grad():
        backward(during, device=where)


def pausing_before_the_engine():
    """Returns `run(job, pause)`. The first backward of `job` calls `pause` last thing before it enters the engine."""
    pauses, run_engine = {}, _torch.run_engine

    def enter(*args, **kwargs):
        pauses.pop(threading.get_ident(), lambda: None)()
        return run_engine(*args, **kwargs)

    def run(job, pause):
        pauses[threading.get_ident()] = pause
        return job()

    _torch.run_engine = enter
    return run


@contextlib.contextmanager
def outranking_backward_queued(device, during):
    """Yields `start`, for a hook that holds the device's thread. It returns once another thread has queued a node.

    That node calls `during`. Its backward is nested so deeply that it goes before one that the hook starts next.
    """
    started, seed, root = Event(), device.randn(3), device.randn(3).requires_grad_().sin()
    root.register_hook(lambda _: during())

    def other():
        await_event(started)
        eager_backward("cpu", lambda: eager_backward("cpu", lambda: root.backward(seed)))

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(other)
        yield lambda: started.set() or await_condition(lambda: seed._use_count() > 2)
        future.result()


# Each makes roots from a leaf on the device and one on the CPU.
ROOTS = {
    "plain": lambda x, c: [x * 2],
    "leaf": lambda x, c: [x],
    "edge": lambda x, c: [get_gradient_edge(x * 2)],
    "second output": lambda x, c: [torch.cat([x, x]).chunk(2)[1]],
    "two": lambda x, c: [x * 2, x.sin()],
    "CPU, then device": lambda x, c: [c * 2, x * 3],
    "device, then CPU leaf": lambda x, c: [x * 3, c],
    "CPU over device": lambda x, c: [(x * 2).cpu()],
    "device over CPU": lambda x, c: [c.to(x.device) * x],
}


def differentiate(device, kind, accumulate):
    x, c = (torch.arange(3.0).to(where).requires_grad_() for where in (device.type, "cpu"))
    roots = ROOTS[kind](x, c)
    seeds = [torch.ones(3).to(getattr(root, "device", device.type)) for root in roots]
    if accumulate:
        torch.autograd.backward(roots, seeds)
    grads = (x.grad, c.grad) if accumulate else torch.autograd.grad(roots, (x, c), seeds, allow_unused=True)
    return [grad if grad is None else grad.tolist() for grad in grads]


@on_device
def test_a_backward_queued_behind_a_hook_does_not_hold_up_a_compiled_one(device):
    jobs = [functools.partial(differentiate, device, *case) for case in itertools.product(ROOTS, (True, False))]
    expected = [job() for job in jobs]
    install()
    run = pausing_before_the_engine()
    with ThreadPoolExecutor(1) as pool:
        for job, grads in zip(jobs, expected, strict=True):
            with backward_in_progress(device.type):
                entering = Event()
                queued = pool.submit(run, job, entering.set)
                await_event(entering)
                compiled_backward("cpu")
                compiled_backward(device.type)
                assert not queued.done()
            assert queued.result(60) == grads


@on_device
def test_the_hook_that_holds_the_device_can_run_the_compiled_backward_itself(device):
    install()
    run, holding, entering = pausing_before_the_engine(), Event(), Event()

    def hook():
        holding.set()
        await_event(entering)
        compiled_backward("cpu")
        compiled_backward(device.type)

    concurrently(
        lambda: eager_backward(device.type, hook),
        lambda: await_event(holding) or run(lambda: eager_backward(device.type), entering.set),
    )


@pytest.mark.parametrize("held_in", ["the call", "a cast"])
@on_device
def test_a_backward_that_started_first_and_is_slow_to_queue_does_not_hold_up_a_compiled_one(device, held_in):
    install()
    run, paused, overtaken = pausing_before_the_engine(), Event(), Event()
    if held_in == "the call":  # nothing of the user's runs there, so a later backward may wait for it
        _window.time = SimpleNamespace(
            monotonic=time.monotonic, sleep=lambda delay: overtaken.set() or time.sleep(delay)
        )

    def pause():
        paused.set()
        await_event(overtaken)

    class PauseInCast(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten._to_copy.default:
                pause()
            return op(*args, **(kwargs or {}))

    def first():
        root, seed = device.randn(3).requires_grad_() * 2, device.randn(3, dtype=torch.double)
        if held_in == "the call":
            return run(lambda: root.backward(seed), pause)
        with PauseInCast():
            root.backward(seed)

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(first)
        await_event(paused)
        with backward_in_progress(device.type):
            overtaken.set()
            compiled_backward("cpu")
        slow.result(60)


@on_device
def test_a_nested_backward_queued_behind_its_own_callers_hook_does_not_hold_up_a_compiled_one(device):
    install()
    run, holding, entering, done = pausing_before_the_engine(), Event(), Event(), Event()
    on_cpu, on_the_device = torch.ones(3, requires_grad=True).sin(), device.randn(3).requires_grad_().sin()
    on_the_device.register_hook(lambda _: holding.set() or await_event(done))
    on_cpu.register_hook(lambda _: await_event(holding) or run(lambda: eager_backward(device.type), entering.set))

    def compiled():
        await_event(entering)
        try:
            compiled_backward("cpu")
        finally:
            done.set()

    concurrently((on_cpu.sum() + on_the_device.sum().cpu()).backward, compiled)


@pytest.mark.parametrize("nested", [eager_backward, compiled_backward])
@on_device
def test_a_nested_backward_that_the_device_puts_off_does_not_hold_up_a_compiled_one(device, nested):
    install()

    def foreign_hook():
        concurrently(lambda: compiled_backward("cpu"))
        compiled_backward(device.type)

    for where in ("cpu", device.type):
        with outranking_backward_queued(device, foreign_hook) as start:
            eager_backward(device.type, lambda where=where: start() or nested(where))


@on_device
def test_a_hook_on_any_kind_of_device_root_can_start_a_backward(device):
    install()
    threading.active_count = lambda: 1
    _eager._HEAD_START = 600  # a backward that waited for its own caller would now hang
    calls = []

    def hook(_):
        calls.append(nested(device.type))
        compiled_backward("cpu")

    for nested in (eager_backward, compiled_backward):  # noqa: B007
        x, leaf = device.randn(2).requires_grad_(), device.randn(2).requires_grad_()
        plain, of_node, edge, (sibling, second) = x.sin(), x.sin(), x.sin(), x.repeat(2).chunk(2)
        for tensor in (plain, edge, sibling):
            tensor.register_hook(hook)
        of_node.grad_fn.register_prehook(hook)
        leaf.register_post_accumulate_grad_hook(hook)
        for root in (plain, of_node, get_gradient_edge(edge), second, leaf):
            torch.autograd.backward([root], [device.randn(2)])
    assert len(calls) == 10


def whole_state():
    module = torch._dynamo.compiled_autograd
    flags = ("compiled_autograd_enabled", "compiled_autograd_enabled_force_eager", "active_disable_ctx", "depth")
    return tls.state(), tls.is_enabled(), module.in_compiled_autograd_region, *(getattr(module, f) for f in flags)


def states_seen_by_a_backward(device):
    seen, caller = [], threading.get_ident()

    def note(*_):
        assert threading.get_ident() != caller
        seen.append(whole_state())

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            note()
            eager_backward(device.type, lambda: eager_backward("cpu", note) or note())
            note()
            torch.autograd.Variable._execution_engine.queue_callback(lambda: seen.append(whole_state()))
            return grad

    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(True):
        x = device.randn(3).requires_grad_()
        x.register_post_accumulate_grad_hook(note)
        result = Noting.apply(x)
        result.register_hook(note)
        result.sum().backward()
    assert len(seen) == 7
    return set(seen)


@on_device
def test_hooks_and_functions_have_the_state_of_the_caller(device):
    install()
    checked = set()

    def check():
        assert states_seen_by_a_backward(device) == {whole_state()}
        checked.add(whole_state())

    with tls.disable():
        check()
    with tls.enable(Spy()), tls.enable(Spy()), tls.disable():
        check()
    with torch.compiler.set_stance("force_eager"), tls.enable(Spy()):
        check()
    compiled_backward("cpu", during=check)
    check()
    assert len(checked) == 5


@on_device
def test_a_compiled_function_in_a_hook_obeys_the_callers_disable(device):
    install()
    counters = torch._dynamo.utils.counters["compiled_autograd"]
    with torch._dynamo.config.patch(compiled_autograd=True):
        step = torch.compile(lambda loss: loss.backward(), backend="eager")
    flagged = torch.compile(lambda x: x + 1 if tls.is_enabled() else x, backend="eager", fullgraph=True)

    def hook():
        with torch.enable_grad():
            step(device.randn(3).requires_grad_().sin().sum())
        zero = torch.zeros(())
        with tls.enable(Spy()):
            assert flagged(zero) == 1
        assert flagged(zero) == 0

    with tls.disable():
        eager_backward(device.type, hook)
    assert counters["captures"] == 0
    eager_backward(device.type, hook)
    assert counters["captures"] == 1


@on_device
def test_a_block_in_a_hook_does_not_reach_another_callers_backward(device):
    install()
    expected, seen = whole_state(), []

    def note():
        seen.append(whole_state())

    def nest(block, start):
        start()
        with block, torch.enable_grad():
            backward(device=device.type)  # the device's thread runs the other caller's node in here

    for block in (tls.enable(Spy()), tls.disable()):
        with outranking_backward_queued(device, note) as start:
            eager_backward(device.type, functools.partial(nest, block, start))
    with contextlib.ExitStack() as left_open:
        eager_backward(device.type, lambda: left_open.enter_context(tls.disable()))
        concurrently(lambda: eager_backward(device.type, note))
    assert seen == [expected] * 3 and tls.state() == OFF


@on_device
def test_a_compiled_backward_on_the_device_gives_eagers_gradients(device):
    x, weight = device.randn(4, 4).requires_grad_(), device.randn(4, 4).requires_grad_()
    scale = torch.full((4,), 2.0, requires_grad=True)

    def gradients():
        def loss():
            hidden = checkpoint(lambda a: (a @ weight).tanh(), x * scale.to(device.type), use_reentrant=False)
            hidden.register_hook(lambda grad: grad * 3)
            return hidden.square().sum()

        x.grad = weight.grad = scale.grad = None
        loss().backward()
        return [grad.cpu() for grad in (x.grad, weight.grad, scale.grad, *torch.autograd.grad(loss(), (x, scale)))]

    expected, spy = gradients(), Spy()
    for compiler in (spy, spy, torch.compile(backend="aot_eager")):
        with tls.enable(compiler):
            assert_close(gradients(), expected)
    assert spy.threads == [threading.get_ident()] * 4


@on_device
def test_compiled_backwards_run_beside_eager_ones_on_the_device(device):
    install()
    barrier = threading.Barrier(4)

    def work(compiles):
        spy, steps = Spy(), 200
        with tls.enable(spy) if compiles else contextlib.nullcontext():
            backward(device=device.type)
            barrier.wait(120)
            for step in range(1, steps):
                backward(lambda step=step: step % 5 or eager_backward(device.type), device=device.type)
        assert spy.threads == [threading.get_ident()] * (steps if compiles else 0)

    concurrently(*(functools.partial(work, compiles) for compiles in (True, True, False, False)))


@on_device
def test_an_eager_backward_on_the_device_keeps_its_nodes_and_streams(device):
    side, other = device.module.Stream(), device.module.Stream()

    def across_streams():
        x, seed = torch.ones(3).to(device.type).requires_grad_(), torch.zeros(3).to(device.type)
        device.module.synchronize()
        with device.module.stream(side):
            root = x * 2
        device.take_log()
        with device.module.stream(other):
            device.keep_busy()
            root.backward(seed.add_(5))
            grad = x.grad.tolist()
        return grad, [(what, *streams) for what, _, *streams in device.take_log()]

    def nodes():
        with torch.autograd.profiler.profile() as profile:
            before = torch.autograd._get_sequence_nr()
            grads = [differentiate(device, kind, accumulate) for kind in ROOTS for accumulate in (True, False)]
            numbers = torch.autograd._get_sequence_nr() - before
        return grads, numbers, sorted(event.name for event in profile.function_events if "evaluate" in event.name)

    expected = across_streams(), nodes()
    install()
    assert (across_streams(), nodes()) == expected and expected[0][0] == [10] * 3
    with backward_in_progress():
        assert across_streams() == expected[0]
