"""Which of torch's specs can be planned for, and quick ways between them and dtensor-core's."""

import functools

import torch

from .. import _torch
from .._core import Layout, Replicate, Spec, bridge
from .._reasons import Reason
from .failures import Failure, attempt
from .records import SpecFields

_KNOWN = (_torch.Replicate, _torch.Shard, _torch.Partial, _torch.StridedShard, _torch.NormPartial, _torch.MaskPartial)
_dtype_named = functools.cache(bridge.dtype_to_torch)


def identify(torch_spec: _torch.DTensorSpec) -> Spec | str:
    """The core value of a spec, or the reason why calls that use it are left to stock."""
    if tuple(vars(torch_spec))[:5] != _torch.SPEC_FIELDS[:5] or type(torch_spec.placements) is not tuple:
        return Reason.ODD_SPEC
    if any(type(placement) not in _KNOWN for placement in torch_spec.placements):
        return Reason.ODD_PLACEMENT
    if type(torch_spec.mesh) is not _torch.DeviceMesh:
        return Reason.ODD_MESH
    if torch_spec.mesh.get_coordinate() is None:
        return Reason.OUTSIDE_MESH
    spec = attempt(lambda: bridge.spec_from_torch(torch_spec), Reason.ODD_SPEC)
    return spec.reason if isinstance(spec, Failure) else spec


def replicated_spec(tensor: torch.Tensor, device_mesh: _torch.DeviceMesh) -> Spec:
    """Of a plain operand."""
    layout = Layout(bridge.mesh_from_torch(device_mesh), [Replicate()] * device_mesh.ndim)
    return Spec(layout, tensor.shape, tensor.stride(), bridge.dtype_from_torch(tensor.dtype))


def tensor_meta(spec: Spec) -> _torch.TensorMeta:
    return _torch.TensorMeta(torch.Size(spec.shape), spec.stride, _dtype_named(spec.dtype))


def fields_of(spec: Spec) -> SpecFields:
    return {**_layout_fields(spec.layout), "tensor_meta": tensor_meta(spec)}


def torch_spec(spec: Spec, mesh: _torch.DeviceMesh) -> _torch.DTensorSpec:
    """Made without the constructor, whose checks are slow and have already passed."""
    made = object.__new__(_torch.DTensorSpec)
    vars(made).update(fields_of(spec), mesh=mesh)
    return made


def in_layout(spec: _torch.DTensorSpec, layout: Layout) -> _torch.DTensorSpec:
    made = object.__new__(_torch.DTensorSpec)
    vars(made).update(_layout_fields(layout), mesh=spec.mesh, tensor_meta=spec.tensor_meta)
    return made


@functools.lru_cache(maxsize=1024)
def _layout_fields(layout: Layout) -> SpecFields:
    placements = tuple(bridge.placement_to_torch(placement) for placement in layout.placements)
    values = None, placements, None, bridge.shard_order_to_torch(layout), layout.strides_encode_order, None
    return dict(zip(_torch.SPEC_FIELDS, values, strict=True))
