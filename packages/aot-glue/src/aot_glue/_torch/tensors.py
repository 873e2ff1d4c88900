"""Tensors, DTensors, and the thread's modes."""

import importlib
import operator
from typing import Any

import torch

from .base import VERSION, C

set_grad_enabled = C._set_grad_enabled
increment_version = C._increment_version
increment_version_publicly = torch.autograd.graph.increment_version
view_replay_enabled, set_view_replay = C._is_view_replay_enabled, C._set_view_replay_enabled
transforms_active = C._are_functorch_transforms_active
without_autocast = C._DisableAutocast
keeps_graph = C._autograd._get_current_graph_task_keep_graph
has_thread_object, thread_object = C._is_key_in_tls, C._get_obj_in_tls
replay_views = C._functionalization.apply_view_meta_sequence
is_view: Any = torch.Tensor._is_view
TensorGuards = C._dynamo.guards.TensorGuards
HigherOrderOperator = torch._ops.HigherOrderOperator


def root_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def shares_memory(dtensor: Any, other: Any) -> bool:
    return bool(C._is_alias_of(dtensor._local_tensor, other._local_tensor))


def was_written(dtensor: Any) -> bool:
    """Of one of Dynamo's examples, whose versions start at zero."""
    return any(one.is_inference() or one._version for one in (dtensor, dtensor._local_tensor))


DTensor: Any = importlib.import_module("torch.distributed.tensor").DTensor if torch.distributed.is_available() else None
AsyncCollectiveTensor: Any = DTensor and torch.distributed._functional_collectives.AsyncCollectiveTensor
new_dtensor: Any = getattr(torch.Tensor, "_dtensor__new__", None)
LOCAL_TENSOR, SPEC_HASH = "_local_tensor", "_hash"
spec_of, local_tensor_of = operator.attrgetter("_spec"), operator.attrgetter(LOCAL_TENSOR)

# A DTensor flattens to the values that a graph takes, and a context that ends with `requires_grad`.
# On 2.11 the mesh is not one of the values: the context starts with the whole spec.
MESH_IS_A_VALUE = VERSION >= (2, 12)
placements_and_order: Any = (
    operator.itemgetter(slice(None, None, 2))
    if MESH_IS_A_VALUE
    else lambda context: (context[0].placements, context[0].shard_order)
)
