"""Ops that torch runs on each rank's term of a partial tensor, although reducing the results gives something else."""

from typing import Any

import torch

from .. import _torch
from .._torch import DTensorSpec, Partial
from .decisions import Decision, Remedy, Replicated, dtype_of, is_integral
from .kinds import Kind

# Over all numbers, they neither keep the order of their operands nor reverse it.
_NOT_MONOTONIC = frozenset({"linalg_vector_norm", "norm", "_foreach_norm", "threshold"}) | {
    f"special_{scaled}modified_bessel_k{order}" for scaled in ("", "scaled_") for order in (0, 1)
}
# They turn one rank's NaN into a number, which another rank's term may then beat.
_REPLACE_NAN = frozenset({"nan_to_num", "sign", "sgn", "fmax", "fmin", "_foreach_sign"})
# Their rules take a partial norm for a partial sum.
_SUMMING = frozenset({"sum", "nansum", "any"})


def review(decision: Decision) -> Remedy:
    found = {
        dim
        for dim in decision.mesh_dims()
        for given, used in zip(decision.given, decision.used, strict=False)
        if (placement := used.placements[dim]).is_partial() and placement == given.placements[dim]
        for result in decision.outputs
        if result.placements[dim].is_partial() and _needs_value(decision.stem, placement, used, result)
    }
    return Replicated(Kind.PARTIAL, found) if found else None


def _needs_value(stem: str, placement: Any, operand: DTensorSpec, result: DTensorSpec) -> bool:
    source, target = dtype_of(operand), dtype_of(result)
    if type(placement) is _torch.NormPartial:
        return (stem in _SUMMING and (stem != "sum" or operand.ndim > 0)) or is_integral(target)
    if type(placement) is not Partial:
        return False
    if placement.reduce_op in ("max", "min"):
        return stem in _NOT_MONOTONIC or target.is_complex or (stem in _REPLACE_NAN and source.is_floating_point)
    if placement.reduce_op == "sum" and torch.bool in (source, target):  # booleans add up to their `or`
        return source is not target
    return is_integral(target) and (not is_integral(source) or stem.startswith("avg_pool"))  # each term is truncated
