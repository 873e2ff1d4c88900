"""Each race is forced with events, in a process of its own that is killed if it hangs."""

import contextlib
import functools
import itertools
import sys
import threading
from threading import Event

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode

import compiled_autograd_tls as tls
from compiled_autograd_tls import _torch, _window
from support.backwards import Spy, await_event, backward, backward_in_progress, concurrently, loss_that_pauses_the_walk
from support.ranks import isolated


def while_another_thread_is_in(block, job):
    """Run `job` on one thread while another waits inside `block(wait)`."""
    inside, finished = Event(), Event()

    def second():
        await_event(inside)
        try:
            return job()
        finally:
            finished.set()

    return concurrently(lambda: block(lambda: inside.set() or await_event(finished)), second)[1]


def enabled(compiler, job, switch=tls.enable):
    with switch(compiler):
        return job()


@pytest.mark.parametrize("switch", ["ours", "torch's"])
@isolated
def test_threads_do_not_see_each_others_switch_or_compiler(switch):
    tls.install()
    switch, first, second = tls.enable if switch == "ours" else torch._dynamo.compiled_autograd._enable, Spy(), Spy()

    def other():
        assert tls.state() == tls.State(False, None, False, False, 0)
        backward()
        enabled(second, backward, switch)

    while_another_thread_is_in(lambda wait: enabled(first, lambda: (backward(), wait()), switch), other)
    assert len(first.threads) == len(second.threads) == 1 and first.threads != second.threads


@isolated
def test_eager_and_compiled_backwards_wait_for_each_other():
    tls.install()

    def meet(kinds):
        barrier, arrived, spies = threading.Barrier(3), [Event() for _ in range(4)], [Spy() for _ in kinds]
        arrived[0].set()

        def job(index):
            await_event(arrived[index])
            with tls.enable(spies[index]) if kinds[index] else contextlib.nullcontext():
                backward(lambda: arrived[index + 1].set() or barrier.wait(60))

        concurrently(*[lambda index=index: job(index) for index in range(3)])
        assert [len(spy.threads) for spy in spies] == list(kinds)

    for kinds in itertools.product((0, 1), repeat=3):
        meet(kinds)


@pytest.mark.parametrize("roots", [1, 2])
@isolated
def test_an_eager_grad_that_is_blocked_in_its_root_does_not_hold_up_a_compiled_one(roots):
    tls.install()
    spy, middle = Spy(), torch.ones(2, requires_grad=True).sin()

    def blocked(wait):
        root = middle.sum()
        root.register_hook(lambda grad: wait())
        assert len(torch.autograd.grad([root] * roots, middle)) == 1

    while_another_thread_is_in(blocked, lambda: enabled(spy, backward))
    assert spy.threads


def roots_with_a_hook(hook):
    """Each root has `hook` among the first that its backward runs. The first three do not hide it from us."""
    x = torch.ones(2, requires_grad=True)
    before, after, of_node, edge, (sibling, second), leaf = x.sin(), x.sin(), x.sin(), x.sin(), x.chunk(2), x.detach()
    after.backward(torch.ones(2), retain_graph=True)
    for tensor in (before, after, edge, sibling):
        tensor.register_hook(hook)
    of_node.grad_fn.register_prehook(hook)
    leaf.requires_grad_().register_post_accumulate_grad_hook(hook)
    return [(root, torch.ones(2)) for root in (before, after, of_node, get_gradient_edge(edge), leaf)] + [
        (second, torch.ones(1))
    ]


@pytest.mark.parametrize("observed", [False, True])
@isolated
def test_a_backward_that_is_blocked_in_any_kind_of_root_does_not_hold_up_a_compiled_one(observed):
    tls.install()
    tls.set_timeout(30)
    spy, waits = Spy(), []
    roots = roots_with_a_hook(lambda _: waits.pop()())[: 3 if observed else None]
    tls.uninstall()  # a root that was hooked under an earlier install must still give the signal
    tls.install()

    def blocked(root, seed, wait):
        waits.append(wait)
        with torch.autograd.set_multithreading_enabled(not observed):
            torch.autograd.backward([root], [seed])

    for root, seed in roots:
        while_another_thread_is_in(functools.partial(blocked, root, seed), lambda: enabled(spy, backward))
    assert len(spy.threads) == len(roots)


@isolated
def test_a_hook_on_any_kind_of_root_can_start_a_compiled_backward():
    tls.install()
    tls.set_timeout(30)
    threading.active_count = lambda: 1
    spy = Spy()
    roots = roots_with_a_hook(lambda _: torch.enable_grad()(enabled)(spy, backward))
    for root, seed in roots:
        torch.autograd.backward([root], [seed])
    assert len(spy.threads) == len(roots)


@isolated
def test_a_node_that_a_backward_may_be_running_gains_no_hook():
    tls.install()
    x = torch.ones(2, requires_grad=True)
    middle, jobs, grads = x * 2, [], []
    middle.register_hook(lambda _: jobs.pop()() if jobs else None)

    def through_middle(job):
        jobs.append(job)
        torch.autograd.grad(middle.sum(), x, retain_graph=True)

    def from_middle():
        grads.extend(torch.autograd.grad(middle, x, torch.ones(2), retain_graph=True)[0].tolist())

    through_middle(from_middle)
    while_another_thread_is_in(through_middle, from_middle)
    assert grads == [2] * 4 and not middle.grad_fn.metadata


@isolated
def test_a_backward_through_the_same_root_does_not_give_the_signal_for_another():
    tls.install()
    x = torch.ones(2, requires_grad=True)
    root = x * 2

    def held_in_cast(wait):
        class Hold(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                if op is torch.ops.aten._to_copy.default:
                    wait()
                return op(*args, **kwargs)

        with Hold():
            root.backward(torch.ones(2, dtype=torch.double), retain_graph=True)

    def overtake():
        root.backward(torch.ones(2), retain_graph=True)
        return len(_window.approaching)

    assert while_another_thread_is_in(held_in_cast, overtake) == 1


@isolated
def test_leaving_a_block_while_another_thread_is_in_backward():
    entered, running, left, spy = Event(), Event(), Event(), Spy()

    def leave():
        enabled(spy, lambda: entered.set() or await_event(running))
        left.set()

    concurrently(leave, lambda: await_event(entered) or backward(lambda: running.set() or await_event(left)))
    assert not spy.threads


@pytest.mark.parametrize("beside", [contextlib.nullcontext, backward_in_progress])
@isolated
def test_the_hook_stays_off_until_an_eager_call_is_past_it(beside):
    tls.install()
    casting, opener_waits, spy, order = Event(), Event(), Spy(), []
    wait = _window._changed.wait
    _window._changed.wait = lambda timeout: opener_waits.set() or wait(timeout)

    class HoldInCast(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten._to_copy.default:
                casting.set()
                await_event(opener_waits)
                assert not _window._open
                order.append("cast")
            return op(*args, **kwargs)

    def eager():
        result, seed = torch.ones(2, requires_grad=True) * 2, torch.ones(2, dtype=torch.double)
        with HoldInCast():
            result.backward(seed)

    loss = loss_that_pauses_the_walk(lambda: order.append("walk"))
    with beside():
        concurrently(eager, lambda: await_event(casting) or enabled(spy, loss.backward))
    assert order[:2] == ["cast", "walk"] and len(spy.threads) == 1


@isolated
def test_the_engine_does_not_make_a_seed_look_queued_while_it_checks_its_arguments():
    """It checks one seed many times over and then fails, so that a reference held for a moment would be seen."""
    copies, seed, most, finished = 5000, torch.zeros(()), 0, Event()
    roots = (get_gradient_edge(torch.zeros((), requires_grad=True)),) * copies + (torch.ones(3, requires_grad=True),)

    def fail_repeatedly():
        try:
            for _ in range(100):
                with pytest.raises(RuntimeError, match=f"invalid gradient at index {copies}"):
                    _torch.run_engine(roots, (seed,) * copies + (torch.ones(2),), False, False, (), True, True)
        finally:
            finished.set()

    def watch():
        nonlocal most
        while not finished.is_set():
            most = max(most, _torch.native_references(seed))

    concurrently(fail_repeatedly, watch)
    assert most <= copies


@isolated
def test_an_eager_call_waits_for_an_open_window_and_can_time_out():
    spy = Spy()
    tls.set_timeout(0.2)

    def eager():
        with pytest.raises(TimeoutError, match="to walk its graph"):
            backward()

    while_another_thread_is_in(lambda wait: enabled(spy, loss_that_pauses_the_walk(wait).backward), eager)
    backward()
    assert len(spy.threads) == 1


@isolated
def test_graphs_with_native_hooks_cannot_overlap_and_say_so():
    tls.set_timeout(0.2)

    def second():
        with pytest.raises(TimeoutError, match=r"C\+\+ hooks.*set_timeout"):
            enabled(Spy(), backward)

    while_another_thread_is_in(lambda wait: enabled(Spy(), lambda: backward(wait, retain=True)), second)
    enabled(Spy(), backward)


@isolated
def test_a_thread_that_is_compiling_a_forward_leaves_others_on():
    spy = Spy()
    with tls.enable(spy):
        backward()
        job = tls.inherit(backward)

    def compiling(wait):
        def backend(graph, inputs):
            with torch._dynamo.compiled_autograd._disable():
                wait()
            return graph

        torch.compile(torch.sin, backend=backend)(torch.ones(2))

    while_another_thread_is_in(compiling, job)
    assert len(spy.threads) == 2


@isolated
def test_tracing_waits_for_dynamos_lock():
    tls.install()
    spy, held, waiting, acquire = Spy(), Event(), Event(), _window.acquire
    lock = torch._dynamo.convert_frame.compile_lock
    _window.acquire = lambda which, why: (which is lock and waiting.set(), acquire(which, why))

    def hold():
        with lock:
            held.set()
            await_event(waiting)
            backward()
            torch._dynamo.reset()

    concurrently(hold, lambda: await_event(held) or enabled(spy, backward))
    assert len(spy.threads) == 1


@isolated
def test_the_flag_is_traced_and_guarded_and_a_forward_with_hooks_is_shared():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def flagged(x):
        return x * (2 if tls.is_enabled() else 3)

    @torch.compile(backend="aot_eager")
    def hooked(x):
        middle = x.sin()
        middle.register_hook(lambda grad: grad * 5)
        return middle.exp()

    def run():
        x = torch.zeros((), requires_grad=True)
        (flagged(x) + hooked(x)).backward()
        return x.grad.item()

    if torch.__version__ < "2.13":  # which refuses to call a compiled function while another thread compiles
        run()
    for _ in range(2):
        with tls.enable(torch.compile(backend="eager")):
            assert (run(), *concurrently(run, tls.inherit(run))) == (7, 8, 7)


@isolated
def test_the_first_thread_to_trace_may_end():
    concurrently(lambda: enabled(Spy(), lambda: backward(retain=True)))
    enabled(Spy(), backward)


@isolated
def test_the_first_thread_to_switch_on_with_a_gpu_may_end():
    tls.install()
    torch.cuda.is_available = lambda: True
    with tls.enable(Spy()):
        stashed = torch._inductor.cudagraph_trees.local.tree_manager_containers
    assert sys.getrefcount(stashed) >= 4  # the stash's, the thread-local's, and our two


@pytest.mark.skipif(torch.__version__ < "2.12", reason="on torch 2.11, all threads share Dynamo's config")
@isolated
def test_the_config_flag_is_per_thread():
    tls.install()
    counters = torch._dynamo.utils.counters["compiled_autograd"]

    def configured(wait):
        torch._dynamo.config.compiled_autograd = True
        torch.compile(lambda loss: (loss.backward(), wait()), backend="eager")(torch.ones((), requires_grad=True).sin())

    while_another_thread_is_in(configured, lambda: backward() or torch.compile(backward, backend="eager")())
    assert counters["captures"] == 1 and not torch._dynamo.config.compiled_autograd


@pytest.mark.slow
@isolated
def test_stress():
    tls.install()
    threads, each = 8, 12_500

    def work(index):
        spy, compiled = Spy(), 0
        for step in range(each):
            compiles = index % 4 == 0 or (index % 4 > 1 and step % 3 == 0)
            x = torch.full((2,), float(index), requires_grad=True)
            with tls.enable(spy, dynamic=index < 4) if compiles else contextlib.nullcontext():
                middle = x * x
                if step % 2:
                    middle.sum().backward()
                    assert x.grad[0] == 2 * index
                else:
                    assert torch.autograd.grad((middle * index).sum(), middle)[0][0] == index
            compiled += compiles
        assert spy.threads == [threading.get_ident()] * compiled

    concurrently(*[lambda index=index: work(index) for index in range(threads)])
