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
from .._torch import REPLICATE, DTensor, Shard, check, decisions, spec_of
from .._torch.frames import hidden_from_dynamo, passed_over_by_dynamo
from . import agreement, kinds
from .shares import replicated
from .sizes import sharded_dim


@passed_over_by_dynamo
def with_true_shapes(stock: Callable[..., Any], count: int, args: Any, kwargs: Any) -> Any:
    """The first `count` of `args` are the function and the settings of `local_map`."""
    meshes = _meshes_of_uneven(args[count:], args[2])
    results = stock(*args, **kwargs)
    return _all_measured(results, meshes) if meshes and _has_shards(results) else results


@hidden_from_dynamo
def _meshes_of_uneven(arguments: Any, wanted: Any) -> list[Any]:
    given = decisions.tree_leaves(arguments)
    return [
        value.device_mesh
        for value, placements in zip(given, wanted or [None] * len(given), strict=False)
        if isinstance(value, DTensor) and _is_uneven(value, placements or value.placements)
    ]


@hidden_from_dynamo
def _has_shards(results: Any) -> bool:
    return any(isinstance(one, DTensor) and _cuts(one) for one in decisions.tree_leaves(results))


def _is_uneven(tensor: DTensor, placements: Any) -> bool:
    sizes = list(tensor.shape)
    for mesh_dim, placement in enumerate(placements):
        if (dim := sharded_dim(placement)) is not None:
            count = tensor.device_mesh.size(mesh_dim)
            left_over = sizes[dim] % (count * (1 if placement.is_shard() else placement.split_factor))
            if guard_or_true(left_over != 0) and kinds.Kind.MISFIT in kinds.chosen:
                if guard_or_false(left_over != 0):
                    return True
                check(left_over == 0, lambda: "In a compiled graph, the arguments of local_map need even shards")
            sizes[dim] //= count
    return False


def _cuts(tensor: DTensor) -> list[int]:
    return [mesh_dim for mesh_dim, placement in enumerate(tensor.placements) if sharded_dim(placement) is not None]


@torch.compiler.disable(reason="the shards are uneven, so the ranks must compare the sizes of local_map's results")  # type: ignore[no-untyped-call, untyped-decorator]
def _all_measured(results: Any, meshes: list[Any]) -> Any:
    def measured(result: DTensor) -> DTensor:
        mesh = result.device_mesh
        is_in_doubt = mesh in meshes and mesh.get_coordinate() is not None and _cuts(result)
        return _measured(result) if is_in_doubt and agreement.is_on(kinds.Kind.MISFIT, mesh) else result

    return decisions.tree_map_only(DTensor, measured, results)


def _measured(result: DTensor) -> DTensor:
    kinds.note(kinds.Kind.MISFIT, "local_map")
    mesh, cuts, local = result.device_mesh, _cuts(result), result.to_local()
    own = torch.tensor([local.shape], device=mesh.device_type)
    by_rank = [Shard(0) if mesh_dim in cuts else REPLICATE for mesh_dim in range(mesh.ndim)]
    shapes = list(map(tuple, DTensor.from_local(own, mesh, by_rank).full_tensor().tolist()))
    if len(set(shapes)) == 1:
        return result
    repeats = [
        math.prod(mesh.size(at) for at in cuts if sharded_dim(result.placements[at]) != dim)
        for dim in range(local.ndim)
    ]
    whole = torch.empty([sum(sizes) // n for n, *sizes in zip(repeats, *shapes, strict=True)], device="meta")
    layout = bridge.layout_from_torch(replicated(spec_of(result), set(range(mesh.ndim)).difference(cuts)))
    ranks = itertools.product(*(range(size if at in cuts else 1) for at, size in enumerate(mesh.shape)))
    if shapes != [local_shape(Spec(layout, whole.shape, whole.stride(), "bool"), rank) for rank in ranks]:
        raise ValueError(
            f"The ranks' results under local_map have the shapes {shapes}, and no tensor is cut like that by "
            f"{result.placements}. Pad the arguments until their shards are even."
        )
    return DTensor.from_local(local.contiguous(), mesh, result.placements, shape=whole.shape, stride=whole.stride())
