"""The private names with which we tell FSDP2 that one of its parameters has another local tensor."""

from typing import Any

import torch
from torch.distributed._composable_state import _module_state_mapping


def owner_of(tensor: torch.Tensor) -> Any:
    """FSDP2's record of this parameter, be it sharded or gathered, or None."""
    for state in [reference() for reference in _module_state_mapping.values()]:
        for group in getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]:
            for record in group.fsdp_params if group else ():
                if (
                    record.sharded_param is tensor
                    or getattr(record, "_unsharded_param", None) is tensor
                    or getattr(record, "_sharded_post_forward_param", None) is tensor
                ):
                    return record
    return None


def is_sharded(record: Any, tensor: torch.Tensor) -> bool:
    return tensor is record.sharded_param


def was_gathered(record: Any) -> bool:
    return bool(record.all_gather_outputs)


def adopt_local_tensor(record: Any) -> None:
    """FSDP2 gathers from an alias of its own, which it takes again from the parameter that the module has."""
    exposed = getattr(record._module_info.module, record._module_info.param_name)  # another, while it is gathered
    record._sharded_param_data = torch.empty(0)  # or it would keep the alias for any tensor in the same storage
    record._setattr_on_modules(record.sharded_param)
    try:
        record.reset_sharded_param()
    finally:
        record._setattr_on_modules(exposed)
