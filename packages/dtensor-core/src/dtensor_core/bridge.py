"""To and from torch's types. This is the only module that imports torch."""

import functools
import weakref
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import placement_types as theirs
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta

from ._layout import Layout, Mesh, Spec
from ._placements import Opaque, Partial, Placement, Replicate, Shard, StridedShard

__all__ = [
    "dtype_from_torch",
    "dtype_to_torch",
    "layout_from_torch",
    "mesh_from_torch",
    "placement_from_torch",
    "placement_to_torch",
    "shard_order_to_torch",
    "spec_from_torch",
    "spec_to_torch",
]

# By address, because DeviceMesh's own equality ignores its process groups.
_meshes: dict[int, tuple["weakref.ref[DeviceMesh]", Mesh]] = {}


def mesh_from_torch(device_mesh: DeviceMesh) -> Mesh:
    """Two meshes give one value only if they also name the same process groups.

    The value holds neither the mesh nor its groups.
    """
    address = id(device_mesh)
    known = _meshes.get(address)
    if known is not None and known[0]() is device_mesh:
        return known[1]
    if not isinstance(device_mesh, DeviceMesh):
        raise TypeError(f"expected a DeviceMesh, got {device_mesh!r}")
    coordinate = device_mesh.get_coordinate()
    identity = (
        _compared_fields(device_mesh),
        tuple(getattr(device_mesh, "_dim_group_names", ())),
        None if coordinate is None else tuple(coordinate),
    )
    mesh = Mesh(device_mesh.shape, identity)
    # The callback runs no Python code, in which a signal's exception would be lost.
    _meshes[address] = weakref.ref(device_mesh, functools.partial(_meshes.pop, address)), mesh
    return mesh


def placement_from_torch(placement: Any) -> Placement:
    """Subclasses of torch's placements, torch's own among them, become `Opaque`."""
    kind = type(placement)
    if kind is theirs.Replicate:
        return Replicate()
    if kind is theirs.Shard:
        return Shard(placement.dim)
    if kind is theirs.Partial:
        return Partial(placement.reduce_op)
    if kind is theirs._StridedShard:
        return StridedShard(placement.dim, _concrete("a split factor", [placement.split_factor])[0])
    if isinstance(placement, theirs.Placement):
        return Opaque(placement)
    raise TypeError(f"expected one of torch's placements, got {placement!r}")


def placement_to_torch(placement: Placement) -> Any:
    match placement:
        case Replicate():
            return theirs.Replicate()
        case Shard():
            return theirs.Shard(placement.dim)
        case Partial():
            return theirs.Partial(placement.reduce_op)
        case StridedShard():
            return theirs._StridedShard(placement.dim, split_factor=placement.split_factor)
        case Opaque():
            return placement.original
    raise TypeError(f"expected a dtensor-core placement, got {placement!r}")


def dtype_from_torch(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_to_torch(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch has no dtype named {name!r}")
    return dtype


def layout_from_torch(spec: DTensorSpec) -> Layout:
    """The layout of `spec`. Its sizes are not read, so they may be symbolic or missing."""
    placements = [placement_from_torch(placement) for placement in spec.placements]
    return Layout(mesh_from_torch(spec.mesh), placements, spec.shard_order, spec.use_strided_shard_as_shard_order)


def shard_order_to_torch(layout: Layout) -> Any:
    """The `shard_order` of a `DTensorSpec`, which is None where strided shards encode it."""
    return None if layout.strides_encode_order else tuple(ShardOrderEntry(*cut) for cut in layout.shard_order)


def spec_from_torch(spec: DTensorSpec) -> Spec:
    meta = spec.tensor_meta
    if meta is None:
        raise ValueError("the spec has no tensor_meta, so only its layout can be converted")
    shape, stride = _concrete("a size", meta.shape), _concrete("a stride", meta.stride)
    return Spec(layout_from_torch(spec), shape, stride, dtype_from_torch(meta.dtype))


def spec_to_torch(spec: Spec, device_mesh: DeviceMesh) -> DTensorSpec:
    """A new `DTensorSpec` on `device_mesh`, which must be the mesh that `spec` describes."""
    layout = spec.layout
    # A mesh made by hand has no identity, and fits any device mesh of its shape.
    if layout.mesh not in (mesh_from_torch(device_mesh), Mesh(device_mesh.shape)):
        raise ValueError(f"the spec belongs to another mesh than {device_mesh}")
    return DTensorSpec(
        device_mesh,
        tuple(placement_to_torch(placement) for placement in layout.placements),
        TensorMeta(torch.Size(spec.shape), spec.stride, dtype_to_torch(spec.dtype)),
        shard_order_to_torch(layout),
        layout.strides_encode_order,
    )


def _compared_fields(mesh: DeviceMesh) -> tuple[Any, ...]:
    if hasattr(mesh, "_hash_key"):  # from torch 2.12
        return mesh._hash_key()
    return mesh.device_type, mesh.mesh_dim_names, mesh._layout, mesh._flatten_rank_map, mesh._thread_id


def _concrete(what: str, numbers: Any) -> Any:
    # Reading a symbolic integer would make the compiler specialise on it.
    if torch.SymInt in map(type, numbers):
        raise ValueError(f"{what} is symbolic: {tuple(numbers)}")
    return numbers
