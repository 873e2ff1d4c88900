"""Operands that torch makes partial by dividing them by the number of ranks, which turns integers into floats."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from .._torch import DTensor, DTensorSpec, decisions
from .._torch.frames import hidden_from_dynamo, is_called_by
from . import kinds
from .decisions import Decision, Handled, Remedy, dtype_of, is_integral, with_operands
from .shares import divided_along, moved_exactly, replicated


def review(decision: Decision) -> Remedy:
    if decision.used is decision.given or len(decision.used) != len(decision.given):
        return None
    # For a result in float32, the operand would be cast to that anyway.
    results = {dtype_of(spec) for spec in decision.outputs} - {torch.float32, torch.complex64}
    targets = [
        used if divided_along(given, used) and _spoils(given, results, decision) else None
        for given, used in zip(decision.given, decision.used, strict=True)
    ]
    if not results or not any(targets):
        return None
    return Handled(kinds.Kind.DIVIDED_INTEGER, functools.partial(_undivided, targets))


def distributing_undivided(stock: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """For `distribute_tensor` alone. Where an op gets this far, its result is in floats, and stock's is right."""

    @hidden_from_dynamo
    def partition(placement: Any, tensor: torch.Tensor, mesh: Any, mesh_dim: int) -> torch.Tensor:
        is_spoilt = placement.is_partial("sum") and is_integral(tensor.dtype)
        if not is_spoilt or not is_called_by("distribute_tensor") or not kinds.is_on(kinds.Kind.DIVIDED_INTEGER):
            return stock(placement, tensor, mesh, mesh_dim)
        kinds.note(kinds.Kind.DIVIDED_INTEGER, "distribute_tensor")
        return torch.zeros_like(tensor) if (mesh.get_coordinate() or [0] * mesh.ndim)[mesh_dim] else tensor.clone()

    return partition


def _spoils(operand: DTensorSpec, results: set[torch.dtype], decision: Decision) -> bool:
    """A scalar in float32 does not change the dtype of a tensor in half precision."""
    is_scalar = operand.ndim == 0 and all(spec.ndim for spec in decision.outputs)
    if is_scalar and results <= {torch.float16, torch.bfloat16}:
        return False
    return any(map(is_integral, (dtype_of(operand), *results)))


def _undivided(targets: list[DTensorSpec | None], op: _torch.Op, args: Any, kwargs: Any) -> Any:
    def shared_out(tensor: torch.Tensor, target: DTensorSpec) -> torch.Tensor:
        if not isinstance(tensor, DTensor):
            tensor = decisions.wrap(tensor, replicated(target, range(target.mesh.ndim)))
        return moved_exactly(tensor, target.placements)

    kinds.note(kinds.Kind.DIVIDED_INTEGER, op)
    return op(*with_operands(args, targets, shared_out), **kwargs)
