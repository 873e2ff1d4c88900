"""What corrections have in common: making a value partial without rounding it."""

from collections.abc import Collection, Sequence

import torch

from .. import _torch
from .._torch import DTensor, DTensorSpec, Partial, Placement, decisions

NEUTRAL = {"sum": 0, "product": 1}


def replicated(spec: DTensorSpec, mesh_dims: Collection[int]) -> DTensorSpec:
    placements = [_torch.REPLICATE if dim in mesh_dims else one for dim, one in enumerate(spec.placements)]
    return decisions.placed(spec, placements)


def can_share_out(placement: Placement) -> bool:
    is_plain = type(placement) is Partial and placement.reduce_op in ("sum", "product", "avg", "max", "min")
    return is_plain or hasattr(getattr(placement, "mask_buffer", None), "is_applied")


def own_share(value: torch.Tensor, spec: DTensorSpec, mesh_dims: Sequence[int]) -> torch.Tensor:
    """This rank's term of a value that all ranks have. The first takes all of a sum, which is exact for any dtype."""
    neutral = neutral_term(spec, mesh_dims)
    return value if neutral is None else value.new_full((), neutral).expand_as(value)


def shared_out_dims(has: DTensorSpec, needs: DTensorSpec) -> list[int]:
    """The mesh dimensions along which a whole value must become a partial one."""
    pairs = enumerate(zip(has.placements, needs.placements, strict=True))
    return [dim for dim, (given, wanted) in pairs if wanted.is_partial() and given != wanted]


def term_for(wanted: DTensorSpec, local: torch.Tensor, given: DTensorSpec) -> torch.Tensor:
    """Redistribute without rounding. The result is only to be read."""
    dims = shared_out_dims(given, wanted)
    return own_share(decisions.moved_local(local, given, replicated(wanted, dims)), wanted, dims)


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
    if not dims:
        return whole
    local = _torch.local_of(whole)  # copied on every rank, since the op may write to it
    return decisions.wrap(torch.empty_like(local).copy_(own_share(local, spec, dims)), spec)


def packed(tensor: DTensor) -> DTensor:
    return decisions.wrap(_torch.local_of(tensor).contiguous(), _torch.spec_of(tensor))


def can_take(target: DTensorSpec, value: DTensorSpec) -> bool:
    return all(can_share_out(target.placements[dim]) for dim in shared_out_dims(value, target))


def cannot_hold(op: _torch.Op, target: DTensorSpec) -> RuntimeError:
    return RuntimeError(
        f"{op} writes to a DTensor with placements {target.placements}, which cannot hold every value. "
        "Redistribute it to Replicate() or call full_tensor() first, or use an op that is not in place."
    )
