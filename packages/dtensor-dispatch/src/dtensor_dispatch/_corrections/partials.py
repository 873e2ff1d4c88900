"""Ops that take one rank's term of a partial tensor for its value."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch
from .._torch import decisions
from . import kinds
from .decisions import Decision, Handled, Remedy
from .shares import holds_sums, replicated, written_parameters
from .views import write_back_one

_FILLS = (torch.ops.aten.fill_.Scalar, torch.ops.aten.fill.Scalar)


def review(decision: Decision) -> Remedy:
    if decision.op is decisions.read_number:
        is_share = any(not decision.given[0].placements[dim].is_replicate() for dim in decision.mesh_dims())
        return Handled(kinds.Kind.PARTIAL_NUMBER, _read_share) if is_share else None
    if decision.op in _FILLS and decision.used is decision.given and _is_sum(decision, decision.given[0]):
        return Handled(kinds.Kind.PARTIAL, _fill_once)
    if names := list(_partial_keywords(decision)):
        return Handled(kinds.Kind.PARTIAL, functools.partial(_with_reduced, names))
    return None


def _partial_keywords(decision: Decision) -> Iterator[str]:
    """torch never redistributes a keyword argument."""
    written = dict(written_parameters(decision.op)).values()
    for name, spec in decision.schema.kwargs_schema.items():
        if isinstance(spec, _torch.DTensorSpec) and name not in written and _partial_dims(spec):
            yield name


def _partial_dims(spec: _torch.DTensorSpec) -> list[int]:
    return [dim for dim, one in enumerate(spec.placements) if one.is_partial() and spec.mesh.size(dim) > 1]


def _with_reduced(names: list[str], op: _torch.Op, args: Any, kwargs: Any) -> Any:
    kinds.note(kinds.Kind.PARTIAL, op)
    specs = {name: _torch.spec_of(kwargs[name]) for name in names}
    wanted = {name: replicated(spec, _partial_dims(spec)).placements for name, spec in specs.items()}
    return op(*args, **kwargs | {name: decisions.moved(kwargs[name], wanted[name]) for name in names})


def _is_sum(decision: Decision, spec: _torch.DTensorSpec) -> bool:
    return any(spec.placements[dim].is_partial("sum") for dim in decision.mesh_dims())


def _fill_once(op: _torch.Op, args: Any, kwargs: Any) -> Any:
    """One rank takes the value and the others zero, so nothing is sent."""
    tensor, value = args
    spec = _torch.spec_of(tensor)
    local = op(_torch.local_of(tensor), value if holds_sums(spec, range(spec.mesh.ndim)) else 0)
    kinds.note(kinds.Kind.PARTIAL, op)
    if not _torch.schema_of(op).is_mutable:
        return decisions.wrap(local, spec)
    write_back_one(op, tensor)
    return tensor


def _read_share(op: _torch.Op, args: Any, kwargs: Any) -> Any:
    """Programs often log a loss on one rank alone, so reducing it here could hang."""
    [tensor] = args
    message = (
        f"This reads one rank's share of a DTensor with placements {tensor.placements}, not its value. "
        "Call full_tensor() on every rank first, or to_local() if the share is what you want."
    )
    kinds.warn(kinds.Kind.PARTIAL_NUMBER, op, message)
    return op(_torch.local_of(tensor))
