"""A compiled backward, in two steps.

torch walks the autograd graph, under its mutex, and hands over the traced graph and its
arguments. That then runs in the carrier's eager backward: outside the mutex, so that
compiled backwards overlap, and inside a real graph task, so that queued callbacks fire.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from . import _task, _thread, _torch, _window
from ._carrier import Carrier
from ._eager import notice_nesting
from ._graphs import TracedGraph


class _Handed(threading.local):
    """For the callbacks that torch makes without arguments of ours."""

    on_graph: Any = None


_handed = _Handed()


class _CompileLockBusy(Exception):
    pass


class Compiled:
    def __init__(self) -> None:
        self._carrier, self._seed = Carrier(), torch.zeros((), device="cpu")
        # torch's cache ignores the dynamic flag. An idle extra root gives static graphs keys of their own.
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        self._static_root = _torch.without_gradient(leaf)
        leaf.requires_grad_(False)

    def run(
        self,
        tensors: tuple[Any, ...],
        grad_tensors: tuple[Any, ...],
        keep_graph: bool,
        create_graph: bool,
        inputs: tuple[Any, ...] = (),
        allow_unreachable: bool = False,
        accumulate_grad: bool = False,
        **options: Any,  # such as disallow_implicit_grad_accumulation, from 2.16
    ) -> Any:
        state = _thread.current()
        compiler, dynamic = _thread.compiler_of(state.tracer_factory), state.dynamic
        notice_nesting()
        task = _task.Task(tensors, inputs, accumulate_grad)
        if not dynamic and _torch.is_well_formed(tensors, grad_tensors, inputs):
            tensors, grad_tensors = (*tensors, self._static_root), (*grad_tensors, self._seed)
        grads: list[Any] = []
        postponed: list[Callable[[], None]] = []

        def carry(graph: TracedGraph, arguments: tuple[Any, ...]) -> None:
            def job() -> None:
                task.id = _torch.graph_task_id()
                grads.extend(graph(compiler, arguments) or ())

            outer = _task.carried.tasks
            try:
                _task.carried.tasks = (*outer, task)
                self._carrier.run(job, keep_graph, create_graph, accumulate_grad, **options)
            finally:
                _task.carried.tasks = outer

        def on_graph(graph: TracedGraph, arguments: tuple[Any, ...]) -> None:
            if graph.must_run_in_engine_call:
                carry(graph, arguments)
            else:
                postponed.append(functools.partial(carry, graph, arguments))

        call = tensors, grad_tensors, keep_graph, create_graph, inputs, True, accumulate_grad
        _walk(lambda: _torch.run_engine(*call, **options), dynamic, on_graph)
        while postponed:
            postponed.pop()()
        if accumulate_grad:
            return None
        for index, grad in enumerate(grads):
            if grad is None and not allow_unreachable:
                raise RuntimeError(
                    f"The differentiated Tensor at index {index} appears to not have been used in the graph. "
                    "To get None for it instead, pass allow_unused=True."
                )
        return tuple(grads)


def _walk(enter_engine: Callable[[], Any], dynamic: bool, on_graph: Callable[..., None]) -> None:
    with contextlib.ExitStack() as tracing:

        def make_tracer() -> _Tracer:
            # Tracing uses globals of FX's, so it needs Dynamo's lock. That comes before the turn, so cannot be awaited.
            _window.close_window()
            if not _torch.compile_lock.acquire(blocking=False):
                raise _CompileLockBusy
            tracing.callback(_torch.compile_lock.release)
            return _Tracer(lambda module: module)

        def received(graph: TracedGraph, arguments: tuple[Any, ...]) -> None:
            _window.close_window()
            tracing.close()
            on_graph(graph, arguments)

        while True:
            with contextlib.suppress(_CompileLockBusy), _window.turn():
                try:
                    _handed.on_graph = received
                    _window.open_window(make_tracer, dynamic)
                    enter_engine()
                    return
                finally:
                    _window.close_window()
                    _handed.on_graph = None
            _window.acquire(
                _torch.compile_lock, "another thread to finish compiling, so that this backward can be traced"
            )
            tracing.callback(_torch.compile_lock.release)


class _Tracer(_torch.compiled_autograd.AutogradCompilerInstance):  # type: ignore[misc,name-defined]
    def end_capture(self, outputs: list[Any]) -> tuple[Any, TracedGraph]:
        wrapper, module = super().end_capture(outputs)
        return _hand_over, TracedGraph(module, wrapper, len(outputs))


def _hand_over(graph: TracedGraph, *arguments: Any) -> list[None]:
    """torch calls this to run a graph from its cache."""
    _handed.on_graph(graph, arguments)
    return [None] * graph.result_count
