"""A route: the order in which torch changes placements, one at a time, to get from one layout to another.

For plain shards in the mesh's own order, torch picks it without a look at the sizes, so it is asked only once.
"""

from collections.abc import Sequence
from typing import Any

from ... import _torch
from ..._core import Layout, Shard, Spec, StridedShard, chunk
from ..._torch import rules
from .. import specs
from ..lru import Lru
from ..records import Redistribution
from ..scope import planning

_known: Lru[list[Any]] = Lru()


def find(redistribution: Redistribution, mesh: _torch.DeviceMesh, afresh: bool) -> tuple[list[Any], bool]:
    """torch's description of each change, and whether its planner had to be asked."""
    source, target = redistribution
    key, wholes = (source.layout, target), _wholes(source, mesh.get_coordinate() or ())
    route = None if afresh or rules.always_searches_paths() else _known.get(key)
    if route is not None:
        return [rules.resized_transform(change, wholes[change.mesh_dim]) for change in route], False
    start, end = ends(redistribution, mesh)
    _torch.assert_no_mixed_partial_types(start.placements)
    _torch.assert_no_mixed_partial_types(end.placements)
    with planning():
        route = rules.transforms(start, end)
    is_size_free = not rules.always_searches_paths() and all(map(_is_plain, key))
    if is_size_free and all(list(change.logical_shape) == wholes[change.mesh_dim] for change in route):
        _known.put(key, route)
    return route, True


def ends(redistribution: Redistribution, mesh: _torch.DeviceMesh) -> tuple[_torch.DTensorSpec, _torch.DTensorSpec]:
    source, target = redistribution
    end = Spec(target, source.shape, source.stride, source.dtype)
    return specs.torch_spec(source, mesh), specs.torch_spec(end, mesh)


def _is_plain(layout: Layout) -> bool:
    return StridedShard not in map(type, layout.placements) and layout is Layout(layout.mesh, layout.placements)


def _wholes(spec: Spec, coordinate: Sequence[int]) -> list[list[int]]:
    """For each dimension of the mesh, the shape that the dimensions before it leave to this rank."""
    shapes = [list(spec.shape)]
    for placement, size, rank in zip(spec.layout.placements[:-1], spec.layout.mesh.shape, coordinate, strict=False):
        shape = shapes[-1].copy()
        if isinstance(placement, Shard):
            shape[placement.dim] = chunk(shape[placement.dim], size, rank).length
        shapes.append(shape)
    return shapes
