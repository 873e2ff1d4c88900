"""An op that needs one DTensor twice in the same layout, which torch redistributes twice.

Two operands are the same if they are one object. Their memory would not do, since ranks may differ in what they copied.
"""

from typing import Any

import torch

from .. import _torch
from .._torch import DTensor, DTensorSpec, decisions
from .._torch.frames import hidden_from_dynamo
from . import agreement, kinds


@hidden_from_dynamo
def moving_once(stock: Any, dispatcher: Any, op: _torch.Op, args: Any, call: Any) -> Any:
    sharding = call.output_sharding
    if sharding.needs_redistribute and call.compute_mesh.get_coordinate() is not None:
        tensors = [one for one in decisions.tree_leaves(args) if isinstance(one, torch.Tensor)]
        if len(set(map(id, tensors))) < len(tensors):
            _move_repeated(dispatcher, tensors, call)
    return stock(dispatcher, op, args, call)


def _move_repeated(dispatcher: Any, tensors: list[torch.Tensor], call: Any) -> None:
    """All the others too, in torch's order, which then finds nothing left to do."""
    sharding, given = call.output_sharding, call.flat_args_schema
    positions = [position for position, one in enumerate(given) if isinstance(one, DTensorSpec)]
    wanted = dict(zip(positions, decisions.specs_in(sharding.redistribute_schema.args_schema), strict=False))
    firsts: dict[Any, int] = {}
    sources = {
        position: firsts.setdefault((id(tensor), spec.placements), position)
        for (position, spec), tensor in zip(wanted.items(), tensors, strict=False)
        if isinstance(tensor, DTensor) and given[position] != spec
    }
    repeats = {position: first for position, first in sources.items() if first != position}
    if not repeats or not agreement.is_on(kinds.Kind.REPEATED_OPERAND, call.compute_mesh):
        return
    call.flat_args_schema = [wanted[at] if at in repeats else one for at, one in enumerate(given)]
    dispatcher.redistribute_local_args(call, sharding.redistribute_schema, sharding.use_val_from_redistribute_schema)
    call.local_args = tuple(call.local_args[repeats.get(at, at)] for at in range(len(call.local_args)))
    call.flat_args_schema = [wanted.get(at, one) for at, one in enumerate(given)]
