"""Backwards on several threads."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch


class Spy:
    """A compiler that counts its compilations, and notes the thread of each run."""

    def __init__(self):
        self.compilations, self.threads = 0, []

    def __call__(self, graph):
        self.compilations += 1
        return lambda *args: self.threads.append(threading.get_ident()) or graph(*args)


def backward(during=None, retain=False, device="cpu"):
    x = torch.rand(3).to(device).requires_grad_()
    middle = x.exp()
    if during:
        middle.register_hook(lambda grad: (during(), None)[1])
    if retain:
        middle.retain_grad()
    (middle * 2).sum().backward()
    assert torch.allclose(x.grad, 2 * middle.detach())


def concurrently(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result() for future in [pool.submit(job) for job in jobs]]


def await_event(event):
    if not event.wait(60):
        raise AssertionError("the other thread did not get there")


def await_condition(holds):
    """For what happens inside the engine, where nothing can set an event."""
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline, "the other thread did not get there"
        time.sleep(0.001)


@contextlib.contextmanager
def backward_in_progress(device="cpu"):
    """For the length of the block, an eager backward of another thread's is in a hook, on `device`."""
    inside, finished = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(backward, lambda: inside.set() or await_event(finished), device=device)
        try:
            await_event(inside)
            yield
        finally:
            finished.set()
        other.result()


def loss_that_pauses_the_walk(pause):
    """Compiled autograd calls `pause` while it walks this graph, which is while the engine's hook is on."""

    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return grad

        def _compiled_autograd_key(ctx):
            pause()
            return (ctx._autograd_function_id,)

    return Identity.apply(torch.ones((), requires_grad=True))
