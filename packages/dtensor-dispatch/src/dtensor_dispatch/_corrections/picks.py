"""Remembering that a gradient is that of an `nll_loss`, for as long as nothing changes it."""

from typing import Any, NamedTuple

import torch

from .. import _torch
from .._torch import DTensor, DTensorSpec, losses
from .._torch.frames import hidden_from_dynamo
from . import facts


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
        facts.keep(gradient, Picks(places, sign, scale, _torch.spec_of(gradient), local))
        for node in nodes:
            _follow_through(node)


def recall(gradient: Any) -> Picks | None:
    return picks if type(picks := facts.recall(gradient)) is Picks else None


def _follow_through(node: Any) -> None:
    @hidden_from_dynamo
    def pass_on(results: Any, given: Any) -> None:
        handle.remove()
        if picks := recall(given[0]):
            facts.forget(given[0])
            facts.keep(results[0], picks._replace(nodes=(*picks.nodes, node)))

    handle = node.register_hook(pass_on)
