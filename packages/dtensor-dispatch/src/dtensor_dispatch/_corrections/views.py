"""Writes through a view that is really a copy, as is `x[0]` of a DTensor whose rows are sharded.

Each rank puts back the part that it owns, without communication, since other ranks may not make the write.
"""

from typing import Any

import torch

from .. import _torch
from .._torch import DTensor, decisions
from . import kinds
from .shares import can_share_out, own_share, warn_of_lost_write, written_parameters
from .sizes import has_symbols, sharded_dim


def write_back(op: _torch.Op, args: Any, kwargs: Any) -> None:
    """Call this once the op has run."""
    for position, name in written_parameters(op):
        value = args[position] if position < len(args) else kwargs.get(name)
        for tensor in value if isinstance(value, list | tuple) else [value]:
            if isinstance(tensor, DTensor) and decisions.base_of(tensor) is not None:
                write_back_one(op, tensor)


def write_back_one(op: _torch.Op, view: DTensor) -> None:
    base = decisions.base_of(view)
    if not isinstance(base, DTensor) or torch.Tag.inplace_view in op.tags or not _is_copy(view, base):
        return
    pairs = list(enumerate(zip(view.placements, base.placements, strict=True)))
    shared_out = [dim for dim, (has, needs) in pairs if needs.is_partial() and has != needs]
    if (
        any(has_symbols(_torch.spec_of(tensor)) for tensor in (view, base))
        or not all(decisions.has_default_order(_torch.spec_of(tensor)) for tensor in (view, base))
        or any(has.is_partial() and has != needs for _, (has, needs) in pairs)
        or not all(view.placements[dim].is_replicate() and can_share_out(base.placements[dim]) for dim in shared_out)
    ):
        return warn_of_lost_write(op)
    with decisions.without_modes():  # a tracer gets the indices as constants
        indices = _indices_to_copy(view, base)
    if indices is None:
        return warn_of_lost_write(op)
    target, values = _torch.local_of(base), own_share(_torch.local_of(view), _torch.spec_of(base), shared_out)
    if base.ndim == 0:
        target.copy_(values.reshape(()))
    else:
        sources, *places = (torch.ops.aten.lift_fresh.default(one).to(target.device) for one in indices)
        target.index_put_(places, values.reshape(-1)[sources])
    kinds.note(kinds.Kind.LOST_WRITE, op)


def _indices_to_copy(view: DTensor, base: DTensor) -> list[torch.Tensor] | None:
    """Those into the view's flattened local tensor, and then those along each dimension of the base's."""
    if (whole := _as_view_of_whole(view, base)) is None:
        return None
    places, owned = _places_in(base, whole, _own_indices(view))
    if any(sharded_dim(placement) is not None for placement in view.placements):
        everything = [torch.arange(size, device="cpu") for size in view.shape]
        if _places_in(base, whole, everything)[1].sum() > owned.sum():  # another rank holds some of this one's
            return None
    return [owned.reshape(-1).nonzero().view(-1), *places]


def _is_copy(view: DTensor, base: DTensor) -> bool:
    own, original = _torch.local_of(view), _torch.local_of(base)
    if original.is_meta or base.device_mesh.get_coordinate() is None or _is_empty(view):
        return False
    return decisions.shares_memory(own, original) is False


def _is_empty(tensor: DTensor) -> bool:
    return not has_symbols(_torch.spec_of(tensor)) and tensor.numel() == 0


def _as_view_of_whole(view: DTensor, base: DTensor) -> torch.Tensor | None:
    """The same view of a plain tensor with no data, for its strides and offset."""
    like_base = torch.empty_like(torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta"))
    if view.dtype != base.dtype or like_base.stride() != base.stride():
        return None
    whole = decisions.replay_views(view, like_base)
    return whole if whole is not None and whole.shape == view.shape else None


def _own_indices(tensor: DTensor) -> list[torch.Tensor]:
    """For each dimension, the global indices that this rank holds."""
    found = []
    for dim, size in enumerate(tensor.shape):
        indices = torch.arange(size, device="cpu")
        for placement, count, rank in zip(
            tensor.placements, tensor.device_mesh.shape, tensor.device_mesh.get_coordinate() or (), strict=True
        ):
            if sharded_dim(placement) == dim:
                parts = indices.chunk(getattr(placement, "split_factor", 1))
                indices = torch.cat([indices[:0], *(one for part in parts for one in part.chunk(count)[rank:][:1])])
        found.append(indices)
    return found


def _places_in(base: DTensor, whole: torch.Tensor, indices: list[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
    """Where these elements of the view lie in the base's local tensor, and which of them lie there at all."""
    offsets = torch.tensor(whole.storage_offset(), device="cpu")
    for along, stride in zip(indices, whole.stride(), strict=True):
        offsets = offsets.unsqueeze(-1) + along * stride
    places, owned = [], torch.ones_like(offsets, dtype=torch.bool)
    for own, size, stride in zip(_own_indices(base), base.shape, base.stride(), strict=True):
        local_index = torch.full((size,), -1, device="cpu")
        local_index[own] = torch.arange(len(own), device="cpu")
        places.append(local_index[offsets // max(stride, 1) % size])
        owned &= places[-1] >= 0
    return [place[owned] for place in places], owned
