"""Copying into the buffers of FSDP2's collectives, and wrapping what comes out.

The copies run the kernels that torch's do. Removable once the `fsdp::` ops no longer come back to Python.
"""

from typing import Any

import torch
from torch import Tensor

from ..._torch import DTensor, DTensorSpec
from . import names as fsdp

_PLAIN = {Tensor}  # a subclass may have its own rule for an `fsdp::` op


def copy_shards_in(*args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 5 or torch.is_grad_enabled():  # not as FSDP2 calls it
        return NotImplemented
    shards, gathered, sizes, total, rank = args
    if {type(gathered), *map(type, shards)} != _PLAIN or gathered.is_meta:
        return NotImplemented
    own = gathered.narrow(0, rank * total, total)
    fsdp.foreach_copy(own.split_with_sizes(sizes), shards)
    return own, gathered


def copy_gradients_in(unsharded_grads: list[Tensor], reduce_scatter_input: Tensor, world_size: int) -> Any:
    if {type(reduce_scatter_input), *map(type, unsharded_grads)} != _PLAIN or torch.is_grad_enabled():
        return NotImplemented
    fsdp.chunk_cat(unsharded_grads, 0, world_size, out=reduce_scatter_input.view(world_size, -1))
    return None


def wrap(local_tensor: Tensor, sharding_spec: DTensorSpec) -> DTensor:
    """Removable once DTensor has no `__init__`, which does nothing unless a program is being exported."""
    return DTensor.__new__(DTensor, local_tensor, sharding_spec, requires_grad=local_tensor.requires_grad)
