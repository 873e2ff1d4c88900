"""Gradients that torch drops, or raises for the lack of."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _torch
from .._torch import AsyncCollectiveTensor, DTensor, graphs

_tracing = threading.local()


def patches() -> Iterator[_torch.Patch]:
    yield *graphs.MAKE_FAKE_INPUTS, _keeping_gradients(getattr(*graphs.MAKE_FAKE_INPUTS))
    for function in (_torch.FromTorchTensor, _torch.Redistribute):
        node = _torch.node_class(function)
        yield node, "apply", _passing_on_none(node.apply)


def async_inputs() -> list[int]:
    """The places of those of the graph that this thread is tracing."""
    return getattr(_tracing, "async_inputs", [])


def _keeping_gradients(stock: Callable[..., Any]) -> Callable[..., Any]:
    """AOTAutograd traces an async input as the tensor inside it, which never requires grad.

    At run time the wait is inside the graph's autograd node, so it is enough to trace the right example.
    """

    @functools.wraps(stock)
    def make_fake_inputs(inputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        given = {place: one for place, one in enumerate(inputs) if isinstance(one, AsyncCollectiveTensor)}
        _tracing.async_inputs = list(given)
        made = stock(inputs, *args, **kwargs)
        fakes = made[0] if isinstance(made, tuple) else made
        for place, original in given.items():
            if original.requires_grad and not fakes[place].requires_grad:
                with torch.enable_grad():
                    leaf = fakes[place].detach().requires_grad_()
                    fakes[place] = leaf if original.is_leaf else graphs.with_history(leaf)
        return made

    return make_fake_inputs


def _passing_on_none(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Where no gradient reaches a DTensor, autograd makes plain zeros, on which the boundary's backward raises."""

    @functools.wraps(stock)
    def apply(node: Any, *grads: Any) -> Any:
        if grads[0] is None or isinstance(grads[0], DTensor):
            return stock(node, *grads)
        return (None,) * len(node.needs_input_grad)

    return apply
