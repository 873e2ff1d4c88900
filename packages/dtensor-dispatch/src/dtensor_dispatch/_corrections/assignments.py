"""`tensor.data = other`, which on stock changes the DTensor's own shape and dtype, and keeps its local tensor."""

from typing import Any

import torch

from .. import _torch
from .._patching.patches import Patches
from .._torch import DTensor, decisions, sharded_parameters, storages
from .._torch.frames import hidden_from_dynamo
from . import agreement, kinds
from .sizes import is_uneven

_NAME = "Tensor.data"


def install(patches: Patches) -> None:
    patches.set(DTensor, "data", property(decisions.DATA.__get__, _assign))


@hidden_from_dynamo
def _assign(tensor: DTensor, other: Any) -> None:
    if not isinstance(other, torch.Tensor) or not agreement.is_on(kinds.Kind.ASSIGNED_DATA, tensor.device_mesh):
        decisions.DATA.__set__(tensor, other)
        return
    if not isinstance(other, DTensor):
        raise TypeError(
            "The data of a DTensor must be a DTensor, since a plain tensor could be the whole or this rank's part. "
            "Make one with distribute_tensor() or DTensor.from_local()."
        )
    with decisions.without_modes(), _torch.without_torch_function():
        owner = sharded_parameters.owner_of(tensor) if isinstance(tensor, torch.nn.Parameter) else None
        if owner is None:
            _take_over(tensor, other)
        else:
            _assign_under_fsdp(tensor, other, owner)
    kinds.note(kinds.Kind.ASSIGNED_DATA, _NAME)


def _take_over(tensor: DTensor, other: DTensor) -> None:
    local = _local_alias(other)
    decisions.DATA.__set__(tensor, other)  # first, since it raises for what a plain tensor would refuse
    decisions.set_contents(tensor, local, _torch.spec_of(other))


def _local_alias(tensor: DTensor) -> torch.Tensor:
    """The same memory, but an in-place view of one leaves the other alone."""
    local: Any = _torch.local_of(tensor)
    return (local.wait() if isinstance(local, _torch.AsyncCollectiveTensor) else local).detach()  # type: ignore[no-any-return]


def _assign_under_fsdp(tensor: DTensor, other: DTensor, owner: Any) -> None:
    """FSDP2 has laid its buffers out for the parameter, which therefore keeps its layout."""
    if (tensor.shape, tensor.device_mesh) != (other.shape, other.device_mesh):
        raise ValueError("FSDP2 manages this parameter, so it keeps its shape and mesh. Assign before fully_shard().")
    if tensor.dtype != other.dtype and sharded_parameters.was_gathered(owner):
        raise ValueError("FSDP2 manages this parameter, so it keeps its dtype. Assign before the first forward.")
    spec, old = _torch.spec_of(tensor), _local_alias(tensor)
    new = _local_alias(decisions.moved(other, spec.placements))
    if not sharded_parameters.is_sharded(owner, tensor):  # the next gather writes to this very memory
        old.data.copy_(new)
    elif not _is_same_memory(tensor, other):  # as it is after `data -= step`
        # FSDP2 moves a short shard to padded memory. If one rank cannot share memory with `other`, none does.
        is_padded = any(is_uneven(spec, dim) for dim in range(spec.ndim))
        new = new.clone(memory_format=torch.contiguous_format) if is_padded else new.contiguous()
        _take_over(tensor, decisions.wrap(new, decisions.with_dtype(spec, new.dtype)))
        sharded_parameters.adopt_local_tensor(owner)


def _is_same_memory(*tensors: DTensor) -> bool:
    left, right = (
        (one.placements, storages.address_of(local.untyped_storage()), storages.geometry_of(local))
        for one in tensors
        for local in [_local_alias(one)]
    )
    return left == right
