"""What the corrections of writes have in common: finding what an op writes to, and making a value partial again."""

import functools
from collections.abc import Collection, Sequence

import torch

from .. import _torch
from .._torch import DTensorSpec, Partial, Placement, decisions
from . import kinds


@functools.cache
def written_parameters(op: _torch.Op) -> tuple[tuple[int, str], ...]:
    parameters = enumerate(_torch.schema_of(op).arguments)
    return tuple((position, one.name) for position, one in parameters if one.alias_info and one.alias_info.is_write)


def replicated(spec: DTensorSpec, mesh_dims: Collection[int]) -> DTensorSpec:
    placements = [_torch.REPLICATE if dim in mesh_dims else one for dim, one in enumerate(spec.placements)]
    return decisions.placed(spec, placements)


def can_share_out(placement: Placement) -> bool:
    return type(placement) is Partial and placement.reduce_op in ("sum", "avg", "max", "min")


def own_share(value: torch.Tensor, spec: DTensorSpec, mesh_dims: Sequence[int]) -> torch.Tensor:
    """This rank's term of a value that all ranks have. The first takes all of a sum, which is exact for any dtype."""
    return value if holds_sums(spec, mesh_dims) else torch.zeros_like(value)


def holds_sums(spec: DTensorSpec, mesh_dims: Sequence[int]) -> bool:
    coordinate = spec.mesh.get_coordinate() or ()
    return all(coordinate[dim] == 0 for dim in mesh_dims if spec.placements[dim].is_partial("sum"))


def warn_of_lost_write(op: _torch.Op) -> None:
    message = (
        f"{op} writes to a redistributed copy of a DTensor, so the DTensor does not change. "
        "Redistribute it to Replicate() first, or use an op that is not in place."
    )
    kinds.warn(kinds.Kind.LOST_WRITE, op, message)
