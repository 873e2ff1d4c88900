"""Remembering that a gradient is that of an `nll_loss`, for as long as nothing changes it."""

import functools
import weakref
from typing import Any, NamedTuple

import torch

from .. import _torch
from .._torch import DTensor, DTensorSpec, losses
from .._torch.frames import hidden_from_dynamo
from . import views


class Picks(NamedTuple):
    """Each row of the gradient has `sign * scale` at one place. The tensors are local."""

    places: torch.Tensor
    sign: torch.Tensor  # -1, or 0 if the target is another rank's
    scale: torch.Tensor
    spec: DTensorSpec  # of the gradient, as it left `nll_loss`
    log_probabilities: torch.Tensor | None  # as `nll_loss` got them, unless that was directly from `log_softmax`
    nodes: tuple[Any, ...] = ()  # that have rearranged or cast it since


def remember(gradient: DTensor, places: Any, sign: Any, scale: Any, log_probabilities: DTensor) -> None:
    """Call this in the backward of `nll_loss`."""
    if (nodes := losses.nodes_before_log_softmax()) is not None:
        local = _torch.local_of(log_probabilities) if nodes else None
        _keep(gradient, Picks(places, sign, scale, _torch.spec_of(gradient), local))
        for node in nodes:
            _follow_through(node)


def recall(gradient: Any) -> Picks | None:
    if type(gradient) is not DTensor or (kept := views.facts.get((now := losses.state_of(gradient))[0])) is None:
        return None
    reference, state, picks = kept
    return picks if reference() is gradient and state == now else None


def forget(gradient: DTensor) -> None:
    views.facts.pop(losses.state_of(gradient)[0], None)


def _keep(gradient: DTensor, picks: Picks) -> None:
    state = losses.state_of(gradient)
    views.facts[state[0]] = weakref.ref(gradient, functools.partial(_drop, state[0])), state, picks


@hidden_from_dynamo
def _drop(address: int, reference: object) -> None:
    if views.facts.get(address, [None])[0] is reference:
        del views.facts[address]


def _follow_through(node: Any) -> None:
    @hidden_from_dynamo
    def pass_on(results: Any, given: Any) -> None:
        handle.remove()
        if picks := recall(given[0]):
            forget(given[0])
            _keep(results[0], picks._replace(nodes=(*picks.nodes, node)))

    handle = node.register_hook(pass_on)
