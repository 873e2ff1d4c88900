"""What corrections have in common: finding what an op writes to, and making a value partial without rounding it."""

import functools
from collections.abc import Collection, Sequence

import torch

from .. import _torch
from .._torch import DTensor, DTensorSpec, Partial, Placement, decisions
from . import kinds

NEUTRAL = {"sum": 0, "product": 1}


@functools.cache
def written_parameters(op: _torch.Op) -> tuple[tuple[int, str], ...]:
    parameters = enumerate(_torch.schema_of(op).arguments)
    return tuple((position, one.name) for position, one in parameters if one.alias_info and one.alias_info.is_write)


def replicated(spec: DTensorSpec, mesh_dims: Collection[int]) -> DTensorSpec:
    placements = [_torch.REPLICATE if dim in mesh_dims else one for dim, one in enumerate(spec.placements)]
    return decisions.placed(spec, placements)


def can_share_out(placement: Placement) -> bool:
    return type(placement) is Partial and placement.reduce_op in ("sum", "product", "avg", "max", "min")


def own_share(value: torch.Tensor, spec: DTensorSpec, mesh_dims: Sequence[int]) -> torch.Tensor:
    """This rank's term of a value that all ranks have. The first takes all of a sum, which is exact for any dtype."""
    neutral = neutral_term(spec, mesh_dims)
    return value if neutral is None else torch.full_like(value, neutral)


def neutral_term(spec: DTensorSpec, mesh_dims: Sequence[int]) -> int | None:
    """What this rank holds of a sum or a product that another rank holds all of."""
    coordinate = spec.mesh.get_coordinate() or ()
    others = [spec.placements[dim] for dim in mesh_dims if coordinate[dim] != 0]
    return next((term for op, term in NEUTRAL.items() if any(one.is_partial(op) for one in others)), None)


def divided_along(given: DTensorSpec, wanted: DTensorSpec) -> list[int]:
    """The mesh dimensions, even of one rank, along which torch would divide a value to make it a partial sum."""
    pairs = enumerate(zip(given.placements, wanted.placements, strict=True))
    return [dim for dim, (has, needs) in pairs if needs == Partial() != has]


def moved_exactly(tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    """In place of that division, one rank takes the value and the others zero."""
    spec = decisions.placed(_torch.spec_of(tensor), placements)
    dims = divided_along(_torch.spec_of(tensor), spec)
    whole = decisions.moved(tensor, replicated(spec, dims).placements)
    # A copy on every rank, since the op may write to it.
    return decisions.wrap(own_share(_torch.local_of(whole), spec, dims).clone(), spec) if dims else whole


def warn_of_lost_write(op: _torch.Op) -> None:
    message = (
        f"{op} writes to a redistributed copy of a DTensor, so the DTensor does not change. "
        "Redistribute it to Replicate() first, or use an op that is not in place."
    )
    kinds.warn(kinds.Kind.LOST_WRITE, op, message)
