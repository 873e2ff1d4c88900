"""`tensor.data = other`, which on stock changes the DTensor's own shape and dtype, and keeps its local tensor."""

from typing import Any

import torch

from .. import _torch
from .._patching.patches import Patches
from .._torch import DTensor, decisions, sharded_parameters
from .._torch.frames import hidden_from_dynamo
from . import agreement, kinds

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
    spec, owner = _torch.spec_of(other), sharded_parameters.owner_of(tensor)
    with decisions.without_modes(), _torch.without_torch_function():
        local = _torch.local_of(other).detach()  # the same memory, but an in-place view of one leaves the other alone
        if owner is not None:
            _check_fits_fsdp(tensor, other)
            local = local.contiguous()
    decisions.DATA.__set__(tensor, other)  # first, since it raises for what a plain tensor would refuse
    decisions.set_contents(tensor, local, spec)
    if owner is not None:
        sharded_parameters.adopt_local_tensor(owner)
    kinds.note(kinds.Kind.ASSIGNED_DATA, _NAME)


def _check_fits_fsdp(tensor: DTensor, other: DTensor) -> None:
    needed, given = ((tuple(one.shape), one.placements, one.device_mesh) for one in (tensor, other))
    if needed != given:
        raise ValueError(
            f"FSDP2 manages this parameter, so its data must keep its shape, placements and mesh: {needed}, "
            f"not {given}. Redistribute the new data, or assign it before fully_shard()."
        )
