"""The private names that the stand-ins use."""

import sys
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch.distributed.fsdp import _common_utils as walks
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as copies
from torch.distributed.fsdp._fully_shard import _fsdp_param as parameters
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as groups
from torch.distributed.fsdp._fully_shard import _fsdp_state as states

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


def has_only_torchs_kernels(op: str) -> bool:
    """Each kernel's description names the file that registered it."""
    lines = torch._C._dispatch_dump(f"fsdp::{op}").splitlines()
    return all(str(copies.__file__) in line for line in lines if "registered at" in line)


for _name in ("split_with_sizes_copy", "chunk_cat"):
    hasattr(torch.ops.fsdp, _name)  # the first lookup makes it an attribute, which can then be watched
