"""Shortcuts for the reads of meshes and placements that other people's hooks make for each layer.

A shortcut takes over the C entry point of torch's function, not its name, so a patch of that name goes in front of it.
"""

import sys
from typing import Any

from torch.distributed import _mesh_layout
from torch.distributed import distributed_c10d as c10d

from ..._patching.feature import Feature
from ..._patching.fingerprint import function_in, locate, places, stored_at
from ..._patching.patches import Patches

_MODULE, _C10D = "torch.distributed.device_mesh", "torch.distributed.distributed_c10d"
_MESH = f"{_MODULE}:DeviceMesh"

# The functions that each kind of read goes past, in any release.
_SIZES = places(_MESH, "__getattribute__") + places(
    "torch.distributed._mesh_layout",
    "_MeshLayout.__len__ _MeshLayout.__getitem__ _MeshLayout.numel _MeshLayout.top_level_sizes _FlatLayout.numel",
)
_RANKS = places(_MODULE, "get_rank") + places(
    _C10D, "_rank_not_in_group _get_default_group is_initialized get_group_rank _World.default_pg _World.pg_group_ranks"
)
_GROUPS = (
    *_SIZES,
    *places(_MESH, "_get_root_mesh _get_mesh_dim_by_name"),
    *places(_MODULE, "_get_pg_from_name _resolve_process_group _maybe_traced_group"),
    "torch.compiler:is_compiling",
)
_SUBMESHES = (
    *_SIZES,
    *_RANKS,
    *places(_MESH, "__new__ __init__ __setattr__ mesh _get_root_mesh _get_slice_mesh_layout _create_sub_mesh"),
    *places(_MESH, "_compute_coordinate_on_dim _compute_coordinates_from_mesh _get_mesh_tensor_from_full_mesh"),
    *places(_MODULE, "is_initialized get_backend"),
)
# The parameter after `self`, if there is one. It is empty if it is never passed by name.
_PARAMETERS = {"__getitem__": "mesh_dim_names", "is_shard": "dim", "is_partial": "reduce_op", "__eq__": ""}
_PARAMETERS |= {"__instancecheck__": ""} | dict.fromkeys(("size", "get_group", "get_local_rank"), "mesh_dim")
_OF_PLACEMENTS = (
    *places("torch._C._distributed:Placement", "is_shard is_replicate is_partial"),
    *places("torch._C._distributed:Shard", "__eq__ dim is_shard"),
    *places("torch._C._distributed:Replicate", "__eq__ is_replicate"),
    *places("torch._C._distributed:Partial", "__eq__ reduce_op is_partial"),
    "torch.distributed.tensor:Shard.__class__.__instancecheck__",  # from 2.12, when it became Python
)

shortcuts: dict[Any, Any] = {}  # by torch's function


def _reads(name: str, replaces: tuple[str, ...], mirrors: tuple[str, ...] = ()) -> Feature:
    methods = tuple(place.rpartition(".")[2] for place in mirrors if place.startswith(_MESH) and ".__" not in place)

    def install(patches: Patches) -> None:
        if sys.version_info >= (3, 14) and mirrors not in ((), _SUBMESHES):
            return  # from then on, looking for patches would cost more than these save
        patches.native.bind_meshes(_mesh_layout, c10d)
        for place in replaces:
            if (function := function_in(stored_at(place))) is not None:
                arguments = function, *locate(place), _PARAMETERS.get(locate(place)[1]), feature.watch, methods
                shortcuts[function] = shortcuts.get(function) or patches.native.read_shortcut(*arguments)
                patches.switch(shortcuts[function].switch)

    feature = Feature(name, install, replaces, mirrors)
    return feature


def _of_mesh(method: str, *mirrors: str) -> Feature:
    return _reads(f"DeviceMesh.{method}", (f"{_MESH}.{method}",), mirrors)


FEATURES = [
    _of_mesh("__getitem__", *_SUBMESHES),
    _of_mesh("size", *_SIZES),
    _of_mesh("shape", *_SIZES),
    _of_mesh("get_group", *_GROUPS),
    _of_mesh("get_local_rank", *_GROUPS, *_RANKS, *places(_MESH, "ndim get_group")),
    _of_mesh("get_rank", *_RANKS),
    _reads("reads of placements", _OF_PLACEMENTS),
]
