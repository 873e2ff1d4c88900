"""An eager backward, which has to say when it is past the engine's hook.

As a rule the engine gets the caller's arguments as they are, and a hook on each root gives the
signal. An extra root gives it where such a hook would be unsafe to add, or might come too late.
"""

import contextvars
import os
import threading
from threading import get_ident
from typing import Any

import torch
from torch.autograd.graph import Node, get_gradient_edge

from . import _roots, _torch
from ._roots import shared_hooks
from ._window import approach, approaching

# A call is known by the id of its context, which the engine takes along to the threads of devices.
# Each has its thread, and the graph task and the node that it was started from.
_running: dict[int, tuple[int, int, Node | None]] = {}
_starting = threading.RLock()  # no call starts while another adds hooks to nodes


class Eager:
    def __init__(self) -> None:
        self._holder = _roots.make_holder()
        # The node of a leaf runs before all others, and does nothing once the leaf needs no gradient.
        self._leaf = torch.zeros((), device="cpu", requires_grad=True)
        self._leaf.register_hook(_arrived)
        self._signal, self._seed = (get_gradient_edge(self._leaf),), (torch.zeros((), device="cpu"),)
        self._leaf.requires_grad_(False)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """In place of the engine's `run_backward`."""
        context = _torch.call_context()
        call = id(context)
        if context is None or call in _running:
            # On 2.11, or when the engine is called directly, a backward has no context of its own.
            try:
                _torch.set_call_context(contextvars.copy_context() if context is None else context.copy())
                return self.run(*args, **kwargs)
            finally:
                _torch.set_call_context(context)
        if _running:
            notice_nesting()
        roots = args[0] if args else kwargs.get("tensors")
        nodes, user_hooks = _roots.read(roots) if isinstance(roots, tuple) else ([], [])
        try:
            approach(call)
            with _starting:
                hooked = not (_running and _may_be_running(nodes)) and not _may_hold_up_others(roots, nodes)
                _running[call] = get_ident(), _torch.graph_task_id(), _torch.current_node()
                if hooked:
                    shared_hooks[call] = _arrived
                    for node in nodes:
                        _roots.attach(self._holder, node)
                    for hooks in user_hooks:
                        _precede(hooks, call)
            return _torch.run_engine(*args, **kwargs) if hooked else self._run_with_extra_root(*args, **kwargs)
        finally:
            for hooks in user_hooks:
                hooks.pop(call, None)
            _let_pass(call)
            _running.pop(call, None)

    def _run_with_extra_root(
        self,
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
        # With inputs, the engine runs only what leads to one of them.
        wanted = inputs and inputs + self._signal
        # Leaves tie, and then the first root wins. Otherwise ours goes last, so that indices in errors stay.
        if _roots.starts_at_leaf(tensors):
            tensors, grad_tensors = self._signal + tensors, self._seed + grad_tensors
        else:
            tensors, grad_tensors = tensors + self._signal, grad_tensors + self._seed
        grads = _torch.run_engine(tensors, grad_tensors, keep_graph, create_graph, wanted, *args, **kwargs)
        return grads and grads[:-1]


def notice_nesting() -> None:
    """A call whose thread has since entered a graph task is past the engine's hook, even if it has yet to say so."""
    here, task = get_ident(), _torch.graph_task_id()
    for call, (thread, outer_task, _) in _running.copy().items():
        if thread == here and outer_task != task:
            _let_pass(call)


def _arrived(_: object) -> None:
    context = _torch.call_context()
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
    if any(thread != here for thread, _, _ in calls):
        return True
    return not {_torch.current_node(), *(node for _, _, node in calls)}.isdisjoint(nodes)


def _may_hold_up_others(roots: Any, nodes: list[Node]) -> bool:
    """Whether a hook that runs before ours could keep another thread waiting, and an extra root would go unseen."""
    return (
        threading.active_count() > 1
        and isinstance(roots, tuple)
        and _roots.may_hide_hooks(roots, nodes)
        and not _torch.nodes_are_observed()
    )


def _forget_other_threads() -> None:
    global _starting
    _starting = threading.RLock()
    for call, (thread, _, _) in _running.copy().items():
        if thread != get_ident():
            del _running[call]
            _let_pass(call)


os.register_at_fork(after_in_child=_forget_other_threads)
