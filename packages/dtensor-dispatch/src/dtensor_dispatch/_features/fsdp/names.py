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

from ... import _torch

Parameter: Any = parameters.FSDPParam
ShardedState: Any = parameters.ShardedState
PostBackward: Any = groups.RegisterPostBackwardFunction
GatherResult: Any = copies.AllGatherResult
DEFAULT_COPY = getattr(copies, "_default_all_gather_output_fn", None)
KEEPS_LAYOUTS = hasattr(Parameter, "all_gather_output_layouts")
USUAL_SETATTR: Any = torch.nn.Module.__setattr__
DISTRIBUTED, MODULES = vars(torch.distributed), sys.modules
MAY_BE_TRACED = _torch.RELEASE < (2, 13)  # by Dynamo, which since then passes over all of FSDP2
HOOKS_REASON = "skipping FSDP hooks"  # what FSDP2 tells `torch._dynamo.disable`
WRAPPED_BY_DYNAMO = "_torchdynamo_orig_callable"  # of a function that it has wrapped around another
skip_code: Any = eval_frame.skip_code  # Dynamo then never starts to compile in that frame
unwrap_if_dead: Any = torch._C._functorch.unwrap_if_dead
apply_to_tensors: Any = vars(states)["_apply_to_tensors"]


def policy_of(state: Any) -> Any:
    return state._mp_policy


def holds_gradients(value: Any) -> bool:
    """Whether FSDP2 finds a tensor in this argument that needs a gradient."""
    if hasattr(walks, "collect_grad_tensors"):
        return bool(walks.collect_grad_tensors(value))
    return any(torch.is_tensor(leaf) and leaf.requires_grad for leaf in torch.utils._pytree.tree_leaves(value))


class RegisterPostBackwardFunction(PostBackward):  # type: ignore[misc]
    """Torch's, without the `setup_context` for which it binds the arguments to a signature in each call."""

    setup_context = staticmethod(torch.autograd.Function.setup_context)

    @staticmethod
    def forward(ctx: Any, group: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.param_group = group
        return inputs


apply_post_backward: Any = vars(torch._C._FunctionBase)["apply"].__get__(None, RegisterPostBackwardFunction)


def has_only_torchs_kernels(op: str) -> bool:
    """Each kernel's description names the file that registered it."""
    lines = torch._C._dispatch_dump(f"fsdp::{op}").splitlines()
    return all(str(copies.__file__) in line for line in lines if "registered at" in line)


for _name in ("all_gather_copy_in", "split_with_sizes_copy", "chunk_cat"):
    hasattr(torch.ops.fsdp, _name)  # the first lookup makes it an attribute, which can then be watched
