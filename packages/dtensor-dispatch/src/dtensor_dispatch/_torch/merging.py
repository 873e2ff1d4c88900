"""The private names with which collectives are merged."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor.parallel import loss
from torch.nn.modules._functions import BackwardHookFunction
from torch.optim import Optimizer

from . import DeviceMesh, collectives, rules, tensor_api, wait_tensor

current_backward: Any = torch._C._current_graph_task_id  # -1 outside one
will_run: Any = torch._C._will_engine_execute_node
assert_on_device: Any = torch._assert_async
copy_each: Any = torch._foreach_copy_
multiply_each: Any = torch._foreach_mul_
divide_each: Any = torch._foreach_div_
zero_each: Any = torch._foreach_zero_
norm_of_each: Any = torch._foreach_norm
BackwardHookNode: Any = BackwardHookFunction._backward_cls  # behind the tensors that a module with such a hook is given
BOUNDARY_FILE, LOSS_FILE = tensor_api.__file__, loss.__file__


def saving_hook() -> Any:
    """The innermost that packs saved tensors, or None. Each run of a checkpointed region has its own."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def is_training() -> bool:
    """Also in the first run of a reentrant checkpoint, where autograd is off in both directions."""
    return torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def forward_hook_count(module: nn.Module) -> int:
    return len(module._forward_pre_hooks) + len(module._forward_hooks) + len(nn.modules.module._global_forward_hooks)


def innermost_hooks(optimizer: Any, before: Any, after: Any) -> list[Any]:
    """By the methods of the base class, since a subclass may pass hooks on to another optimizer."""
    handles = [Optimizer.register_step_pre_hook(optimizer, before), Optimizer.register_step_post_hook(optimizer, after)]
    optimizer._optimizer_step_post_hooks.move_to_end(handles[1].id, last=False)
    return handles


def sum_in_place(term: torch.Tensor, mesh: DeviceMesh, mesh_dim: int) -> None:
    arguments = term, "sum", rules.group_name(mesh, mesh_dim)
    if torch._C._len_torch_dispatch_stack():  # CommDebugMode does not know the op that works in place
        term.copy_(wait_tensor(collectives.all_reduce.default(*arguments)))
    else:
        wait_tensor(collectives.all_reduce_.default(*arguments))


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def collectives_so_far(group: Any) -> int:
    """Zero for a backend that does not count them."""
    with contextlib.suppress(RuntimeError):
        return int(group._get_sequence_number_for_group())
    return 0


def before_hooks(node: Any, result: int) -> tuple[Any, int]:
    """The edge that this one would be, if no module had a backward hook."""
    while type(node) is BackwardHookNode:
        node, result = node.next_functions[result]
    return node, result


def identity_of(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, int] | None]:
    """A tensor that lives as long as this one, and what tells its views apart. A backward hook changes neither."""
    if not tensor.requires_grad:
        return tensor, None
    node, result = before_hooks(tensor.grad_fn, tensor.output_nr)
    is_leaf = node is None or hasattr(node, "variable")
    return tensor if tensor._base is None else tensor._base, None if is_leaf else (number_of(node), result)
