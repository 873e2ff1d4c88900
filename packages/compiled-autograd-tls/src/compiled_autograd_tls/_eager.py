"""An eager backward, which has to say when it is past the engine's hook.

As a rule the engine gets the caller's arguments as they are, and a hook on each root gives the
signal. An extra root gives it where such a hook would be unsafe to add, or might come too late.

On a device, a hook comes too late if its node is queued behind another backward's. So a call to a
device does without the extra root only if no other is running, and later calls let it go first.
"""

import contextvars
import os
import threading
import time
from threading import get_ident
from typing import Any

import torch
from torch.autograd.graph import Node, get_gradient_edge

from . import _roots, _torch
from ._roots import shared_hooks
from ._seeds import Seeds
from ._window import approach, approaching, let_go_first

_HEAD_START = 5.0  # in seconds. It has an end because a hook that runs before ours may be waiting for the later call
_CALLER = "autograd_caller"  # in the stash: the context again, where a nested backward does not overwrite it

# A call is known by the id of its context, which the engine takes along to the threads of devices.
# Each has its thread, the graph task and the node that it was started from, and the end of its head start.
_running: dict[int, tuple[int, int, Node | None, float]] = {}
_starting = threading.RLock()  # no call starts while another adds hooks to nodes


class Eager:
    def __init__(self) -> None:
        self._holder = _roots.make_holder()
        # The node of a leaf runs before all others, and does nothing once the leaf needs no gradient.
        self._leaf = torch.zeros((), device="cpu", requires_grad=True)
        self._leaf.register_hook(_arrived)
        self._signal, self._seeds = (get_gradient_edge(self._leaf),), Seeds()
        self._leaf.requires_grad_(False)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """In place of the engine's `run_backward`."""
        context = _torch.read_stash(_torch.CONTEXT) if _torch.may_be_stashed(_torch.CONTEXT) else None
        call = id(context)
        if context is None or call in _running:
            # On 2.11, or when the engine is called directly, a backward has no context of its own.
            try:
                _torch.stash(_torch.CONTEXT, contextvars.copy_context() if context is None else context.copy())
                return self.run(*args, **kwargs)
            finally:
                _torch.stash(_torch.CONTEXT, context)
        if _running:
            notice_nesting()
        roots: Any = args[0] if args else kwargs.get("tensors")
        grads = args[1] if len(args) > 1 else kwargs.get("grad_tensors")
        nodes, user_hooks, on_device = _roots.read(roots, grads) if isinstance(roots, tuple) else ([], [], False)
        try:
            approach(call)
            with _starting:
                crowded = _running and (on_device or _may_be_running(nodes))
                hooked = not crowded and not (threading.active_count() > 1 and _may_be_held(roots, nodes, on_device))
                head_start = time.monotonic() + _HEAD_START if on_device and hooked else 0.0
                _running[call] = get_ident(), _torch.graph_task_id(), _torch.current_node(), head_start
                if hooked:
                    shared_hooks[call] = _arrived
                    for node in nodes:
                        _roots.attach(self._holder, node)
                    for hooks in user_hooks:
                        _precede(hooks, call)
            if not hooked:
                return self._run_with_extra_root(call, *args, **kwargs)
            if on_device and _roots.may_hide_hooks(roots, nodes):
                return _run_as_caller(context, args, kwargs)
            return _torch.run_engine(*args, **kwargs)
        finally:
            for hooks in user_hooks:
                hooks.pop(call, None)
            if call in approaching:
                _let_pass(call)
            _running.pop(call, None)

    def _run_with_extra_root(
        self,
        call: int,
        /,
        tensors: Any,
        grad_tensors: Any,
        keep_graph: bool,
        create_graph: bool,
        inputs: Any = (),
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not _torch.is_well_formed(tensors, grad_tensors, inputs):
            return _torch.run_engine(tensors, grad_tensors, keep_graph, create_graph, inputs, *args, **kwargs)
        if len(approaching) > 1:
            for other, (thread, _, _, head_start) in _running.copy().items():
                if head_start and thread != get_ident():
                    let_go_first(other, head_start)
        # With inputs, the engine runs only what leads to one of them.
        wanted = inputs and inputs + self._signal
        seed = approaching[call] = self._seeds.take()
        # Leaves tie, and then the first root wins. Otherwise ours goes last, so that indices in errors stay.
        if _roots.starts_at_leaf(tensors):
            tensors, grad_tensors = self._signal + tensors, (seed, *grad_tensors)
        else:
            tensors, grad_tensors = tensors + self._signal, (*grad_tensors, seed)
        grads = _torch.run_engine(tensors, grad_tensors, keep_graph, create_graph, wanted, *args, **kwargs)
        self._seeds.give_back(seed)
        return grads and grads[:-1]


def _run_as_caller(context: contextvars.Context, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A hook that runs before ours, on the device's thread, may start a backward that must not wait for this one."""
    outer = _torch.stashed(_CALLER)
    try:
        _torch.stash(_CALLER, context)
        return _torch.run_engine(*args, **kwargs)
    finally:
        _torch.stash(_CALLER, outer)


def notice_nesting() -> None:
    """A call whose thread has since entered a graph task is past the engine's hook, even if it has yet to say so.

    So is the call whose node a device's thread is running.
    """
    here, task = get_ident(), _torch.graph_task_id()
    for call, (thread, outer_task, _, head_start) in _running.copy().items():
        if outer_task != task and (thread == here or (head_start and call == id(_torch.stashed(_CALLER)))):
            _let_pass(call)


def _arrived(_: object) -> None:
    try:
        context = _torch.read_stash(_torch.CONTEXT)
    except RuntimeError:
        context = None
    if context is None:  # a backward in an earlier hook has removed it
        notice_nesting()
    else:
        _let_pass(id(context))


def _let_pass(call: int) -> None:
    # In this order, so that compiled autograd never finds our hook on a node.
    shared_hooks.pop(call, None)
    approaching.pop(call, None)


def _precede(hooks: dict[Any, _roots.Hook], call: int) -> None:
    """The user's hooks on a root run before ours on its node, and may wait for another thread."""

    def first(grad: object) -> None:
        hooks.pop(call, None)
        _arrived(grad)

    _roots.put_first(hooks, call, first)


def _may_be_running(nodes: list[Node]) -> bool:
    """Whether a backward that has already begun might be in one of `nodes`."""
    here, calls = get_ident(), _running.copy().values()
    if any(thread != here for thread, _, _, _ in calls):
        return True
    return not {_torch.current_node(), *(node for _, _, node, _ in calls)}.isdisjoint(nodes)


def _may_be_held(roots: Any, nodes: list[Node], on_device: bool) -> bool:
    """Whether the user's code could run before our hook and keep others waiting, and an extra root would go unseen.

    That is a hidden hook, or a mode that is shown the cast of a gradient and outlasts the head start.
    """
    return (
        isinstance(roots, tuple)
        and (_roots.may_hide_hooks(roots, nodes) or (on_device and _torch.dispatch_mode_count() > 0))
        and not _torch.nodes_are_observed()
    )


def _forget_other_threads() -> None:
    global _starting
    _starting = threading.RLock()
    for call, (thread, *_) in _running.copy().items():
        if thread != get_ident():
            del _running[call]
            _let_pass(call)


os.register_at_fork(after_in_child=_forget_other_threads)
