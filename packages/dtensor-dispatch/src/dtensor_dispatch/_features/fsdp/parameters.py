"""FSDP2's loops over the parameters of a group, for the usual parameter.

An unusual one has tied modules, an all-gather extension, a subclass or a method of its own, and is left to torch.
Removable once torch keeps what these loops work out for each step.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .names import Parameter, ShardedState, copies

_SHARDED, _UNSHARDED = ShardedState.SHARDED, ShardedState.UNSHARDED
_SWITCHING = ("to_sharded", "to_unsharded", "_setattr_on_modules", "free_unsharded_param", "free_all_gather_outputs")
_ALLOCATING = ("init_all_gather_outputs", "alloc_all_gather_outputs")
_TARGET = "_dtensor_dispatch_target"  # of an all-gather output, so that the two die together
_USUAL_SETATTR: Any = nn.Module.__setattr__
_DEFAULT_COPY = getattr(copies, "_default_all_gather_output_fn", None)


class _Target(NamedTuple):
    """Where one parameter is gathered to."""

    key: tuple[int, int, torch.dtype]  # ranks, elements from each, and their dtype
    storage: torch.UntypedStorage
    nbytes: int
    rows: Tensor  # one for each rank. It has its own version counter, so autograd does not see the parameter change.


def _registry_of(parameter: Any) -> dict[str, Any] | None:
    """The one dict in which torch would put this parameter, or None if it would do anything more."""
    if type(parameter) is not Parameter or not vars(parameter).keys().isdisjoint(_SWITCHING):
        return None
    info = parameter._module_info
    module = info.module
    is_usual = not info.shared_modules and type(module).__setattr__ is _USUAL_SETATTR
    return module._parameters if is_usual else None


def _is_extended(parameter: Any) -> bool:
    return type(parameter) is not Parameter or hasattr(parameter.sharded_param._local_tensor, "fsdp_pre_all_gather")


def unshard(group: Any) -> Any:
    if group.is_unsharded:
        return None
    for parameter in group.fsdp_params:
        registry, whole = _registry_of(parameter), parameter._unsharded_param
        if (
            registry is None
            or parameter.sharded_state is not _SHARDED
            or whole.requires_grad != parameter.sharded_param.requires_grad
        ):
            parameter.to_unsharded()
        else:
            registry[parameter._module_info.param_name] = whole
            parameter.sharded_state = _UNSHARDED
    group._sharded_state = _UNSHARDED
    return None


def reshard(group: Any) -> Any:
    if group.is_sharded:
        return None
    if group._all_gather_result is not None:
        return NotImplemented
    for parameter in group.fsdp_params:
        registry = _registry_of(parameter)
        if registry is None or parameter._unsharded_inner_tensors or getattr(parameter, "keep_unsharded_storage", 0):
            parameter.to_sharded()
            continue
        registry[parameter._module_info.param_name] = parameter.sharded_param
        for output in parameter.all_gather_outputs:
            storage = output.untyped_storage()
            if storage.nbytes():
                storage.resize_(0)
        parameter.sharded_state = _SHARDED
    group._sharded_state = _SHARDED
    return None


def list_shards(fsdp_params: list[Any]) -> Any:
    """For parameters that are gathered just as they are stored."""
    shards = []
    for parameter in fsdp_params:
        if (
            parameter.param_dtype is not None
            or parameter.offload_to_cpu
            or parameter.sharded_state is not _SHARDED
            or getattr(parameter, "needs_nonzero_dim_padding", False)
            or _is_extended(parameter)
        ):
            return NotImplemented
        shards.append([parameter._sharded_param_data])
    return shards


def copy_out(
    all_gather_result: Any, fsdp_params: list[Any], group: Any, *, all_gather_output_fn: Any = _DEFAULT_COPY
) -> Any:
    """For parameters that are sharded by rows, and have been gathered before."""
    gathered, event, work, _, _, sizes = all_gather_result
    if all_gather_output_fn is not _DEFAULT_COPY or type(gathered) is not Tensor or len(sizes) != len(fsdp_params):
        return NotImplemented
    ranks, dtype, targets = group.size(), gathered.dtype, []
    for parameter, size in zip(fsdp_params, sizes, strict=True):
        target = _target_of(parameter, (ranks, size, dtype))
        if target is None:
            return NotImplemented
        targets.append(target)
    if event is not None:
        getattr(torch, gathered.device.type).current_stream().wait_event(event)
    if isinstance(work, torch.distributed.Work):
        work.wait()
    for _, storage, nbytes, _ in targets:
        if storage.nbytes() != nbytes:
            storage.resize_(nbytes)
    torch.split_with_sizes_copy(gathered.view(ranks, -1), sizes, 1, out=[target.rows for target in targets])
    return None


def _target_of(parameter: Any, key: tuple[int, int, torch.dtype]) -> _Target | None:
    outputs = parameter.all_gather_outputs
    if (
        len(outputs) != 1
        or _is_extended(parameter)
        or parameter.fsdp_placement.dim
        or not vars(parameter).keys().isdisjoint(_ALLOCATING)
    ):
        return None
    output = outputs[0]
    target: _Target | None = getattr(output, _TARGET, None)
    if target is not None and target.key == key and target.storage is output.untyped_storage():
        return target
    ranks, size, dtype = key
    if type(output) is not Tensor or output.is_inference() or not size:
        return None
    if output.dtype != dtype or output.shape != (ranks * size,):
        return None
    target = _Target(key, output.untyped_storage(), output.nbytes, output.data.view(ranks, size))
    setattr(output, _TARGET, target)
    return target
