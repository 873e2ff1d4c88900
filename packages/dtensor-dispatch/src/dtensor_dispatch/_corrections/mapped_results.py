"""The results of `local_map`, whose shapes torch works out as if every rank's shard were as large as this one's.

If an argument is cut unevenly, the ranks compare the sizes of their results. Dynamo traces the first part of this.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from .._core import Spec, bridge, local_shape
from .._torch import REPLICATE, DTensor, DTensorSpec, Shard, check, decisions, spec_of
from .._torch.frames import hidden_from_dynamo, passed_over_by_dynamo
from . import agreement, kinds
from .shares import replicated
from .sizes import sharded_dim

_Cuts = list[tuple[Any, int]]  # each a mesh and one of its dimensions
_WHY = "the shards are uneven, so the ranks must compare the sizes of local_map's results"


@passed_over_by_dynamo
def with_true_shapes(stock: Callable[..., Any], count: int, args: Any, kwargs: Any) -> Any:
    """The first `count` of `args` are the function and the settings of `local_map`."""
    uneven = _uneven_cuts(args[count:], args[2])
    results = stock(*args, **kwargs)
    return _all_measured(results, uneven) if uneven and _any_in_doubt(results, uneven) else results


@hidden_from_dynamo
def _uneven_cuts(arguments: Any, wanted: Any) -> _Cuts:
    given, found = decisions.tree_leaves(arguments), []
    for value, placements in zip(given, wanted or [None] * len(given), strict=False):
        if isinstance(value, DTensor):
            found += [(value.device_mesh, at) for at in uneven_along(value, placements or value.placements)]
    return found


def uneven_along(tensor: DTensor, placements: Any) -> list[int]:
    """Along another mesh dimension, ranks may even disagree on the shape, as after `from_local` of their own tokens."""
    sizes: list[Any] = list(tensor.shape)  # None once the pieces differ
    found = []
    for mesh_dim, placement in enumerate(placements):
        dim = sharded_dim(placement)  # one that does not fit is torch's to reject
        if dim is not None and -len(sizes) <= dim < len(sizes) and mesh_dim < tensor.device_mesh.ndim:
            count = tensor.device_mesh.size(mesh_dim)
            parts = count * (1 if placement.is_shard() else placement.split_factor)
            sizes[dim] = None if sizes[dim] is None or _leaves_some(sizes[dim] % parts) else sizes[dim] // count
            found += [mesh_dim] if sizes[dim] is None else []
    return found


def _leaves_some(left_over: Any) -> bool:
    if not guard_or_true(left_over != 0) or kinds.Kind.MISFIT not in kinds.chosen:
        return False
    if guard_or_false(left_over != 0):
        return True
    check(left_over == 0, lambda: "In a compiled graph, the arguments of local_map need even shards")
    return False


@hidden_from_dynamo
def _any_in_doubt(results: Any, uneven: _Cuts) -> bool:
    return any(_doubts(one, uneven) for one in decisions.tree_leaves(results) if isinstance(one, DTensor))


def _doubts(result: DTensor, uneven: _Cuts) -> list[int]:
    mesh_dims = [at for mesh, at in uneven if mesh == result.device_mesh]
    return [at for at, one in enumerate(result.placements) if at in mesh_dims and sharded_dim(one) is not None]


@torch.compiler.disable(reason=_WHY)  # type: ignore[no-untyped-call, untyped-decorator]
def _all_measured(results: Any, uneven: _Cuts) -> Any:
    if decisions.is_making_a_graph():
        raise RuntimeError(f"This call cannot be traced: {_WHY}. Pad the arguments until their shards are even.")
    if decisions.is_tracing() or decisions.world_with_peers() is None:  # no real rank is there to ask
        return results
    return decisions.tree_map_only(DTensor, lambda result: _measured(result, _doubts(result, uneven)), results)


def _measured(result: DTensor, doubts: list[int]) -> DTensor:
    mesh, local = result.device_mesh, result.to_local()
    if not doubts or mesh.get_coordinate() is None or not agreement.is_on(kinds.Kind.MISFIT, mesh):
        return result
    kinds.note(kinds.Kind.MISFIT, "local_map")
    own = torch.tensor([[local.shape, local.dim_order()]], device=mesh.device_type)
    by_rank = [Shard(0) if at in doubts else REPLICATE for at in range(mesh.ndim)]
    shapes, orders = zip(*DTensor.from_local(own, mesh, by_rank).full_tensor().tolist(), strict=True)
    if shapes.count(shapes[0]) == len(shapes):
        return result
    whole = torch.empty_permuted(_whole_shape(spec_of(result), doubts, shapes), orders[0], device="meta")
    return DTensor.from_local(local, mesh, result.placements, shape=whole.shape, stride=whole.stride())


def _whole_shape(claimed: DTensorSpec, doubts: list[int], shapes: Any) -> list[int]:
    """From the shapes of the ranks along the mesh dimensions in doubt. Along the others, the shards are even."""
    mesh, dims = claimed.mesh, list(map(sharded_dim, claimed.placements))
    whole = [
        sum(sizes) * math.prod(mesh.size(at) for at, cut in enumerate(dims) if cut == dim) // len(shapes)
        for dim, sizes in enumerate(zip(*shapes, strict=True))
    ]
    layout = bridge.layout_from_torch(replicated(claimed, [at for at, cut in enumerate(dims) if cut is None]))
    ranks = itertools.product(*(range(size if at in doubts else 1) for at, size in enumerate(mesh.shape)))
    if list(map(tuple, shapes)) != [local_shape(Spec(layout, whole, [0] * len(whole), "bool"), at) for at in ranks]:
        raise ValueError(
            f"The ranks' results under local_map have the shapes {list(shapes)}, and no tensor is cut like that by "
            f"{claimed.placements}. Pad the arguments until their shards are even."
        )
    return whole
