"""The private names with which we correct the backward of `loss_parallel`."""

import copy
import re
from typing import Any

import torch
from torch._prims_common import make_contiguous_strides_for
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor.parallel import loss

from . import DeviceMesh, DTensorSpec, Op

LOG_SOFTMAX_BACKWARD: Op = torch.ops.aten._log_softmax_backward_data.default
HANDLERS: dict[Op, Any] = loss.customized_loss_ops  # type: ignore[assignment]
mesh_dim_of_classes: Any = loss._find_all_reduce_mesh_dim
# They move or cast the elements of one gradient, and save no tensor, so they can be called again.
_REARRANGES = re.compile(
    r"(View|UnsafeView|ReshapeAlias|Alias|Clone|ToCopy|T|Transpose|Permute|Unsqueeze|Squeeze|Slice|Select)Backward\d"
)


def nodes_before_log_softmax() -> list[Any] | None:
    """Those between the running autograd node and that of a `log_softmax`. None if another kind lies between."""
    node: Any = torch._C._current_autograd_node()
    found = []
    if node is None or not node.name().startswith("NllLoss"):  # as under compiled autograd
        return []
    while (node := node.next_functions[0][0]) is not None and (name := node.name()) != "LogSoftmaxBackward0":
        if not _REARRANGES.fullmatch(name):
            return None
        found.append(node)
    return found


def contiguous_spec(spec: DTensorSpec) -> DTensorSpec:
    meta: Any = spec.tensor_meta
    if meta.stride == (stride := make_contiguous_strides_for(meta.shape)):
        return spec
    changed = copy.copy(spec)
    changed.tensor_meta = meta._replace(stride=stride)
    return changed


def summed(term: torch.Tensor, mesh: DeviceMesh, mesh_dim: int) -> Any:
    return collectives.wait_tensor(collectives.all_reduce(term, "sum", (mesh, mesh_dim)))  # type: ignore[no-untyped-call]
