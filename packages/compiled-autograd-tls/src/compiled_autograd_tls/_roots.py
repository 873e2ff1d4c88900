"""Hooks on the roots of an eager backward, which tell that it has begun without adding a node to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, Node

from . import _torch

Hook = Callable[[Any], None]

# A node cannot lose a tensor hook. So each is given this one dict of hooks, once, which is empty between calls.
shared_hooks: dict[int, Hook] = {}


def make_holder() -> torch.Tensor:
    """A node takes a dict of hooks only from a tensor."""
    holder = torch.zeros((), device="cpu")
    _torch.set_tensor_hooks(holder, shared_hooks)
    return holder


def attach(holder: torch.Tensor, node: Any) -> None:
    """No one may be running `node`: the engine reads its list of hooks without a lock."""
    metadata = node.metadata
    if __name__ not in metadata:
        metadata[__name__] = None
        _torch.add_hooks_of(holder, node)


def read(roots: tuple[Any, ...], grads: Any) -> tuple[list[Node], list[dict[Any, Hook]], bool]:
    """The nodes of the roots that are not leaves, the user's hooks on root tensors, and whether one is on a device.

    Whatever is not a root is skipped, for the engine to reject.
    """
    nodes, user_hooks, on_device = [], [], False
    with _torch.no_torch_function():
        for root in roots:
            if isinstance(root, torch.Tensor):
                if (node := _torch.grad_fn(root)) is not None:
                    nodes.append(node)
                if hooks := _torch.tensor_hooks(root):
                    user_hooks.append(hooks)
                if not _torch.is_cpu(root):
                    on_device = True
            elif isinstance(root, GradientEdge) and _torch.is_node(root.node):
                nodes.append(root.node)
                for grad in grads if isinstance(grads, tuple) else ():  # a node does not tell its device
                    if isinstance(grad, torch.Tensor) and not _torch.is_cpu(grad):
                        on_device = True
    return nodes, user_hooks, on_device and _torch.uses_device_threads()


def may_hide_hooks(roots: tuple[Any, ...], nodes: list[Node]) -> bool:
    """Whether a hook that `read` cannot find may run before ours: a leaf's, or that of a tensor that was not passed."""
    return (
        len(nodes) < len(roots)
        or any(isinstance(root, GradientEdge) for root in roots)
        or any(_torch.output_count(node) > 1 for node in nodes)
    )


def starts_at_leaf(roots: tuple[Any, ...]) -> bool:
    """Whether one of the roots is a leaf, and the engine will reject none."""
    found = False
    with _torch.no_torch_function():
        for root in roots:
            if isinstance(root, torch.Tensor) and root.requires_grad:
                found = found or root.is_leaf
            elif isinstance(root, GradientEdge):
                found = found or _torch.leaf_of(root.node) is not None
            else:
                return False
    return found


def put_first(hooks: dict[Any, Hook], key: object, hook: Hook) -> None:
    # The engine reads the order of insertion, which an OrderedDict's move_to_end does not change.
    others = list(dict.keys(hooks))
    hooks[key] = hook
    for other in others:
        if other in hooks:  # no calls in here, so that no other thread can remove the hook halfway
            moved = hooks[other]
            del hooks[other]
            hooks[other] = moved
