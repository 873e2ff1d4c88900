"""Operands that torch makes partial by dividing them by the number of ranks, which turns integers into floats."""

import functools
from typing import Any

import torch

from .. import _torch
from .._torch import DTensor, DTensorSpec, decisions
from . import kinds
from .decisions import Decision, Handled, Remedy, dtype_of, is_integral
from .shares import own_share, replicated


def review(decision: Decision) -> Remedy:
    if decision.used is decision.given or len(decision.used) != len(decision.given):
        return None
    # For a result in float32, the operand would be cast to that anyway.
    results = {dtype_of(spec) for spec in decision.outputs} - {torch.float32, torch.complex64}
    targets = [
        used if (is_integral(dtype_of(given)) or any(map(is_integral, results))) and _divided(given, used) else None
        for given, used in zip(decision.given, decision.used, strict=True)
    ]
    if not results or not any(targets):
        return None
    return Handled(kinds.Kind.DIVIDED_INTEGER, functools.partial(_on_one_rank, targets))


def _divided(given: DTensorSpec, used: DTensorSpec) -> list[int]:
    """Along these mesh dimensions, even one with a single rank."""
    pairs = enumerate(zip(given.placements, used.placements, strict=True))
    return [dim for dim, (has, needs) in pairs if needs == _torch.Partial() != has]


def _on_one_rank(targets: list[DTensorSpec | None], op: _torch.Op, args: Any, kwargs: Any) -> Any:
    """One rank takes the value and the others zero, so nothing more is sent."""
    each = iter(targets)

    def shared_out(tensor: torch.Tensor) -> torch.Tensor:
        if (target := next(each)) is None:
            return tensor
        if not isinstance(tensor, DTensor):
            tensor = decisions.wrap(tensor, replicated(target, range(target.mesh.ndim)))
        spec = decisions.placed(_torch.spec_of(tensor), target.placements)
        dims = _divided(_torch.spec_of(tensor), spec)
        whole = decisions.moved(tensor, replicated(spec, dims).placements)
        return decisions.wrap(own_share(_torch.local_of(whole), spec, dims), spec)

    kinds.note(kinds.Kind.DIVIDED_INTEGER, op)
    return op(*decisions.tree_map_only(torch.Tensor, shared_out, args), **kwargs)
