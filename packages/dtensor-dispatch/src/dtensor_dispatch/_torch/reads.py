"""Where torch answers the reads that have a shortcut."""

import torch
from torch.distributed import _mesh_layout, device_mesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from . import DeviceMesh, MeshGrid, World, c10d, places

# The pybind11 classes that hold the placements' methods.
NATIVE_PLACEMENTS = (Placement, *(kind.__mro__[1] for kind in (Shard, Replicate, Partial)))
PLACEMENTS_MODULE = "torch._C._distributed"


# The functions that each kind of read goes past, in any release.
BEHIND_SIZES = [
    *places(DeviceMesh, "__getattribute__"),
    *places(MeshGrid, "__len__ __getitem__ numel top_level_sizes"),
    *places(getattr(_mesh_layout, "_FlatLayout", MeshGrid), "numel"),
]
BEHIND_RANKS = [
    *places(device_mesh, "get_rank"),
    *places(c10d, "_rank_not_in_group _get_default_group is_initialized get_group_rank"),
    *places(World, "default_pg pg_group_ranks"),
]
BEHIND_GROUPS = [
    *BEHIND_SIZES,
    *places(DeviceMesh, "_get_root_mesh _get_mesh_dim_by_name"),
    *places(device_mesh, "_get_pg_from_name _resolve_process_group _maybe_traced_group"),
    *places(torch.compiler, "is_compiling"),
]
BEHIND_LOCAL_RANKS = [*BEHIND_GROUPS, *BEHIND_RANKS, *places(DeviceMesh, "ndim get_group")]
BEHIND_SUBMESHES = [
    *BEHIND_SIZES,
    *BEHIND_RANKS,
    *places(DeviceMesh, "__new__ __init__ __setattr__ mesh _get_root_mesh _get_slice_mesh_layout _create_sub_mesh"),
    *places(DeviceMesh, "_compute_coordinate_on_dim _compute_coordinates_from_mesh _get_mesh_tensor_from_full_mesh"),
    *places(device_mesh, "is_initialized get_backend"),
]
