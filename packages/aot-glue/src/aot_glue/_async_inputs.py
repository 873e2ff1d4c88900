"""The gradient of an input that is an async tensor, such as the result of a `RowwiseParallel` layer.

AOTAutograd traces the tensor inside it, which never requires grad, so the graph's backward drops that gradient.
At run time the wait is inside the graph's autograd node, so it is enough to trace the right example.
"""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from . import _torch
from ._torch_places import ASYNC_INPUTS


@contextlib.contextmanager
def keeping_gradients(examples: list[Any], notes: list[str]) -> Iterator[None]:
    """For the graph that this thread compiles meanwhile. Removable once torch traces such an input with its history."""
    places = [place for place, one in enumerate(examples) if _needs_gradient(one)]
    if places and not ASYNC_INPUTS.is_on(notes):
        remedy = "torch.compile may drop the gradient of an async input: call its wait() first"
        warnings.warn(f"aot-glue: {ASYNC_INPUTS.why_off()}. {remedy}.", RuntimeWarning, stacklevel=1)
        places = []
    if not places:
        yield
        return
    stock, thread = getattr(*_torch.FAKE_INPUT_FACTORY), threading.get_ident()

    def make_fake_inputs(inputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        given = list(inputs) if threading.get_ident() == thread else []
        made = stock(inputs, *args, **kwargs)
        fakes = made[0] if isinstance(made, tuple) else made
        for place, original in enumerate(given):
            if _needs_gradient(original) and not fakes[place].requires_grad:
                with torch.enable_grad():
                    leaf = fakes[place].detach().requires_grad_()
                    fakes[place] = leaf if original.is_leaf else _WithHistory.apply(leaf)  # type: ignore[no-untyped-call]
        return made

    # On disk, the graph must not be taken for one of plain inputs, which waits for nothing.
    tag = f"{torch.compiler.config.cache_key_tag} with async inputs {places}"
    setattr(*_torch.FAKE_INPUT_FACTORY, make_fake_inputs)
    try:
        with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
            yield
    finally:
        setattr(*_torch.FAKE_INPUT_FACTORY, stock)


def _needs_gradient(example: Any) -> bool:
    return type(example) is _torch.AsyncCollectiveTensor and example.requires_grad


class _WithHistory(torch.autograd.Function):
    """A graph may write to the result of an op, and not to a leaf."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads
