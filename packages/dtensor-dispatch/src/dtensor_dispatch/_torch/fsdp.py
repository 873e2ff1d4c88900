"""The private names that FSDP2's leaves use, and the contract of each leaf."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo import decorators, eval_frame
from torch.autograd import Function, profiler
from torch.distributed.fsdp import _common_utils as walks
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as copies
from torch.distributed.fsdp._fully_shard import _fsdp_param as parameters
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as groups
from torch.distributed.fsdp._fully_shard import _fsdp_state as states
from torch.distributed.tensor import DTensor

from . import Place, places

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
Group: Any = groups.FSDPParamGroup
Parameter: Any = parameters.FSDPParam
ShardedState: Any = parameters.ShardedState
PostBackward: Any = groups.RegisterPostBackwardFunction
DisableContext: Any = eval_frame.DisableContext
HOOKS_REASON = "skipping FSDP hooks"  # what FSDP2 tells `torch._dynamo.disable`
WRAPPED_BY_DYNAMO = "_torchdynamo_orig_callable"  # of a function that it has wrapped around another
skip_code: Any = eval_frame.skip_code  # Dynamo then never starts to compile in that frame
chunk_cat: Any = torch._chunk_cat
foreach_copy: Any = torch._foreach_copy_
unwrap_if_dead: Any = torch._C._functorch.unwrap_if_dead
apply_to_tensors: Any = vars(states)["_apply_to_tensors"]


def has_no_type_checker() -> bool:
    """Whether torch has looked for spmd_types and not found it, or it is checking nothing on this thread."""
    if vars(torch.distributed).get("_spmd_types_available") is False:
        return True
    is_checking = getattr(sys.modules.get("spmd_types"), "is_type_checking", None)
    return is_checking is not None and not is_checking()


def policy_of(state: Any) -> Any:
    return state._mp_policy


def holds_gradients(value: Any) -> bool:
    """Whether FSDP2 finds a tensor in this argument that needs a gradient."""
    if hasattr(walks, "collect_grad_tensors"):
        return bool(walks.collect_grad_tensors(value))
    return any(torch.is_tensor(leaf) and leaf.requires_grad for leaf in torch.utils._pytree.tree_leaves(value))


# Without the Python in front of it, which before torch 2.16 works out the signature of `forward` for each call.
apply_post_backward: Any = vars(torch._C._FunctionBase)["apply"].__get__(None, PostBackward)


def kernels_of(op: str) -> list[str]:
    """The dispatch key of each kernel, so that one that a backend has added or overridden shows."""
    return sorted(line.partition(":")[0] for line in torch._C._dispatch_dump(op).splitlines())


class Contract(NamedTuple):
    """A leaf holds only while all of this is as it was in a release that the leaf was checked against."""

    place: Place  # that the leaf takes
    behind: Sequence[Place]  # what torch's function calls in any release, and the leaf does not
    op: str | None = None  # whose kernel the leaf stands for


def _packet(name: str) -> Place:
    hasattr(torch.ops.fsdp, name)  # the first lookup makes it an attribute
    return torch.ops.fsdp, name


_RANGES = places(profiler.record_function, "__init__ __enter__ __exit__")
_SETTING = [*places(Parameter, "_setattr_on_modules"), *places(parameters, "unsafe_setattr_param")]
_TYPE_CHECKER = places(torch.distributed, "_is_spmd_types_available")

CONTRACTS = {
    "ranges": Contract((groups, "record_function"), _RANGES),
    "disabling Dynamo": Contract((decorators, "DisableContext"), places(DisableContext, "__init__ __call__")),
    "finding a hook": Contract((decorators, "innermost_fn"), places(eval_frame, "_static_getattr")),
    "a state's type checks": Contract((states, "_spmd_no_typecheck"), _TYPE_CHECKER),
    "a group's type checks": Contract((groups, "_spmd_no_typecheck"), _TYPE_CHECKER),
    "casting inputs": Contract(
        (states.FSDPState, "_cast_forward_inputs"),
        [*_RANGES, (torch.profiler, "record_function"), *places(states, "_apply_to_tensors _cast_fp_tensor")],
    ),
    "hooking inputs": Contract(
        (Group, "_register_post_backward_hook"),
        [
            *places(groups, "collect_grad_tensors replace_grad_tensors RegisterPostBackwardFunction"),
            *places(walks, "_collect_grad_tensors _replace_grad_tensors"),
            *places(PostBackward, "apply forward"),
            (Function, "apply"),
        ],
    ),
    "listing shards": Contract(
        (copies, "_get_param_all_gather_inputs"),
        [*places(Parameter, "all_gather_inputs _sharded_local_tensor"), (parameters, "_to_dtype_if_needed")],
    ),
    "copying shards in": Contract(
        (torch.ops.fsdp.all_gather_copy_in, "_op"),
        [*places(copies, "all_gather_copy_in_cuda all_gather_copy_in_default"), (torch, "_foreach_copy_")],
        "fsdp::all_gather_copy_in",
    ),
    "copying parameters out": Contract(
        (groups, "foreach_all_gather_copy_out"),
        [
            *places(copies, "split_with_sizes_copy _wait_all_gather _default_all_gather_output_fn _get_device_handle"),
            _packet("split_with_sizes_copy"),
            *places(Parameter, "init_all_gather_outputs alloc_all_gather_outputs all_gather_output_layouts"),
            *places(parameters, "alloc_storage _get_all_gather_output_layout"),
        ],
        "fsdp::split_with_sizes_copy",
    ),
    "unsharding": Contract(
        (Group, "_to_unsharded"),
        [*_SETTING, (Parameter, "to_unsharded"), (parameters, "set_requires_grad_if_needed")],
    ),
    "resharding": Contract(
        (Group, "_to_sharded"),
        [
            *_SETTING,
            *places(Parameter, "to_sharded free_unsharded_param free_all_gather_outputs"),
            (parameters, "free_storage"),
        ],
    ),
    "copying gradients in": Contract(
        (copies, "foreach_reduce_scatter_copy_in"),
        [(copies, "chunk_cat"), _packet("chunk_cat"), (torch, "_chunk_cat")],
        "fsdp::chunk_cat",
    ),
    "wrapping": Contract((parameters, "_from_local_no_grad"), places(DTensor, "__new__ __init__")),
}
