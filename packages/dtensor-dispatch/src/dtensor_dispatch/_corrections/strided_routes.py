"""Redistributing the strided shards of a reshape, once they have passed through `from_local` or `redistribute`.

Those take every strided shard for an order of the mesh's dimensions. Where no order fits, torch picks the route as if
strided shards cut nothing, and so undoes the cuts of one dimension in the wrong order.
"""

from collections.abc import Callable
from typing import Any

from .._torch import DTensorSpec, StridedShard, decisions
from .._torch.frames import hidden_from_dynamo
from . import agreement, kinds
from .sizes import sharded_dim


def routing_soundly(find: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    @hidden_from_dynamo
    def call(source: DTensorSpec, target: DTensorSpec, *args: Any, **kwargs: Any) -> list[Any]:
        route = find(source, target, *args, **kwargs)
        ends = list(map(decisions.as_folded_unless_reordered, (source, target)))
        is_sound = (ends[0] is source and ends[1] is target) or not _meets_another_cut(list(source.placements), route)
        if is_sound or not agreement.is_on(kinds.Kind.RESHAPE, source.mesh):
            return route
        kinds.note(kinds.Kind.RESHAPE, "redistribute")
        return find(*ends, *args, **kwargs)

    return call


def _meets_another_cut(placements: list[Any], route: list[Any]) -> bool:
    """Whether a step changes a dimension that has several cuts, one of them strided."""
    for step in route:
        for placement in step.src_dst_placements:
            placements[step.mesh_dim], dim = placement, sharded_dim(placement)
            cuts = [one for one in placements if dim is not None and sharded_dim(one) == dim]
            if len(cuts) > 1 and any(isinstance(cut, StridedShard) for cut in cuts):
                return True
    return False
