"""Lazily conjugated shards that an op must send. The collective rejects them, but not one that was padded."""

import functools
from typing import Any

import torch

from .. import _torch
from .._engine.ops.effects import written_parameters
from .._torch import DTensor, decisions
from . import kinds
from .decisions import Decision, Handled, Remedy, with_operands
from .sizes import is_uneven


def review(decision: Decision) -> Remedy:
    targets = [
        used.placements if given.placements != used.placements and _is_complex_and_uneven(given) else None
        for given, used in zip(decision.given, decision.used, strict=False)
    ]
    if not any(targets) or (targets[0] and written_parameters(decision.op)):
        return None
    return Handled(kinds.Kind.EMPTY_SHARD, functools.partial(_resolving, targets))


def _is_complex_and_uneven(spec: _torch.DTensorSpec) -> bool:
    is_complex = spec.tensor_meta is not None and spec.tensor_meta.dtype.is_complex
    return is_complex and any(is_uneven(spec, dim) for dim in range(spec.ndim))


def _resolving(targets: list[Any], op: _torch.Op, args: Any, kwargs: Any) -> Any:
    def sent(tensor: torch.Tensor, placements: Any) -> torch.Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        if (local := _torch.local_of(tensor)).is_conj():
            kinds.note(kinds.Kind.EMPTY_SHARD, op)
            # `resolve_conj` does nothing this far down the dispatcher.
            tensor = decisions.wrap(local.conj().conj_physical(), _torch.spec_of(tensor))
        return decisions.moved(tensor, placements)

    return op(*with_operands(args, targets, sent), **kwargs)
