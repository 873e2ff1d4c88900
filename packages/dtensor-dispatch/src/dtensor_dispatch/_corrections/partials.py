"""Ops that take one rank's term of a partial tensor for its value."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from .._torch import DTensor, decisions
from .._torch.frames import hidden_from_dynamo
from . import kinds
from .decisions import Decision, Handled, Remedy, Replicated
from .shares import NEUTRAL, cannot_hold, neutral_term, replicated
from .views import after_write_to

_FILLS = (torch.ops.aten.fill_.Scalar, torch.ops.aten.fill.Scalar)


def review_fill(decision: Decision) -> Remedy:
    is_wrong = decision.op in _FILLS and decision.used is decision.given and _counts_twice(decision)
    return Handled(kinds.Kind.PARTIAL, _fill_once, warns_if_skipped=True) if is_wrong else None


def review_new(decision: Decision) -> Remedy:
    """A new tensor of its operand's shape gets its placements, and so the whole value as each rank's term."""
    if not _counts_twice(decision):
        return None
    return Handled(kinds.Kind.PARTIAL, functools.partial(_new_once, decision.sharding), warns_if_skipped=True)


def _new_once(sharding: Any, op: _torch.Op, args: Any, kwargs: Any) -> Any:
    local: Any = decisions.local_results(op, args, kwargs, sharding)
    made = decisions.wrap(local, decisions.with_dtype(sharding.output_spec, local.dtype))
    return _fill_once(torch.ops.aten.fill_.Scalar, (made, args[2] if len(args) > 2 else 1), {})


def review_division(decision: Decision) -> Remedy:
    """Removable with support for 2.11."""
    dims = [dim for dim in decision.mesh_dims() for spec in decision.used[1:] if spec.placements[dim].is_partial()]
    return Replicated(kinds.Kind.PARTIAL, dims, operands=[1]) if dims else None


def _with_reduced_keywords(stock: Callable[..., Any], op: _torch.Op, args: Any, kwargs: Any) -> Any:
    """torch never redistributes a keyword argument, and leaves it out of the key of its decision."""

    def reduced(tensor: DTensor) -> DTensor:
        if not (dims := [dim for dim, placement in enumerate(tensor.placements) if placement.is_partial()]):
            return tensor
        kinds.note(kinds.Kind.PARTIAL, op)
        return decisions.moved(tensor, replicated(_torch.spec_of(tensor), dims).placements)

    return stock(op, args, decisions.tree_map_only(DTensor, reduced, kwargs))


def _counts_twice(decision: Decision) -> bool:
    """Whether a value that every rank holds would reduce to another."""
    [result] = decision.results
    return any(result.placements[dim].is_partial(op) for dim in decision.mesh_dims() for op in NEUTRAL)


def _fill_once(op: _torch.Op, args: Any, kwargs: Any) -> Any:
    """One rank takes the value and the others a neutral term, so nothing is sent."""
    tensor, value = args
    spec = _torch.spec_of(tensor)
    if any(type(placement) is _torch.NormPartial for placement in spec.placements) and value < 0:
        raise cannot_hold(op, spec)
    neutral = neutral_term(spec, range(spec.mesh.ndim))
    local = op(_torch.local_of(tensor), value if neutral is None else neutral)
    kinds.note(kinds.Kind.PARTIAL, op)
    if not _torch.schema_of(op).is_mutable:
        return decisions.wrap(local, spec)
    after_write_to(op, tensor)
    return tensor


def making_once(stock: Callable[..., DTensor]) -> Callable[..., DTensor]:
    """For `torch.distributed.tensor.full` and its kin, which give every rank the whole value as its term."""

    @hidden_from_dynamo
    def make(*args: Any, **kwargs: Any) -> DTensor:
        tensor = stock(*args, **kwargs)
        if any(placement.is_partial() for placement in tensor.placements) and kinds.is_on(kinds.Kind.PARTIAL):
            kinds.note(kinds.Kind.PARTIAL, args[0].__name__)
            spec = _torch.spec_of(tensor)
            if spec.mesh.get_coordinate() and (neutral := neutral_term(spec, range(spec.mesh.ndim))) is not None:
                _torch.local_of(tensor).detach().fill_(neutral)
        return tensor

    return make


HANDLERS = {torch.ops.aten.linalg_pinv.atol_rtol_tensor: _with_reduced_keywords}
