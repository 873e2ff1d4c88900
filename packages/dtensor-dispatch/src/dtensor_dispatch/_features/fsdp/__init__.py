"""Stand-ins for the functions that FSDP2 calls for each module or parameter in each step.

Ours does the usual case, mostly natively, and returns `NotImplemented` for any other, before any side effect.
"""

from ..._patching.feature import Feature
from ..._patching.fingerprint import places
from ..._patching.patches import Patches
from . import inputs, names
from .extensions import RememberingInspect
from .stand_ins import RELEASES, noticing_kernels, stand_in

_COPIES, _PARAMS, _GROUPS, _STATES = (
    f"torch.distributed.fsdp._fully_shard._fsdp_{name}" for name in ("collectives", "param", "param_group", "state")
)
_PARAM, _GROUP, _OPS = f"{_PARAMS}:FSDPParam", f"{_GROUPS}:FSDPParamGroup", "torch:ops.fsdp"
_DECORATORS, _FRAMES = "torch._dynamo.decorators", "torch._dynamo.eval_frame"
_RANGES = places("torch.autograd.profiler:record_function", "__init__ __enter__ __exit__")
_SETTING = f"{_PARAM}._setattr_on_modules", f"{_PARAMS}:unsafe_setattr_param"
_TYPE_CHECKER = "torch.distributed:_is_spmd_types_available"
_REGISTER = "torch.library:Library.impl"


def _install(patches: Patches) -> None:
    patches.wrap(_REGISTER, noticing_kernels)
    patches.set(names.parameters, "inspect", RememberingInspect())


FEATURES = [
    Feature(
        "FSDP2",
        _install,
        wraps=(_REGISTER,),
        also="`inspect` in the module of its parameters, to keep the signatures of all-gather extensions",
    ),
    stand_in("ranges", "no_range", f"{_GROUPS}:record_function", *_RANGES, skips_ops=True),
    stand_in(
        "disabling Dynamo",
        "disabling_dynamo",
        f"{_DECORATORS}:DisableContext",
        *places(f"{_FRAMES}:DisableContext", "__init__ __call__"),
    ),
    stand_in(
        "finding a hook",
        "unwrapped_hook",
        f"{_DECORATORS}:innermost_fn",
        f"{_FRAMES}:_static_getattr",
        is_counted=False,
    ),
    stand_in(
        "a state's type checks", "no_type_checks", f"{_STATES}:_spmd_no_typecheck", _TYPE_CHECKER, releases=RELEASES[1:]
    ),
    stand_in(
        "a group's type checks", "no_type_checks", f"{_GROUPS}:_spmd_no_typecheck", _TYPE_CHECKER, releases=RELEASES[1:]
    ),
    stand_in(
        "casting inputs",
        inputs.cast,
        f"{_STATES}:FSDPState._cast_forward_inputs",
        *_RANGES,
        "torch.profiler:record_function",
        *places(_STATES, "_apply_to_tensors _cast_fp_tensor"),
        skips_ops=True,
    ),
    stand_in(
        "hooking inputs",
        inputs.hook,
        f"{_GROUP}._register_post_backward_hook",
        *places(_GROUPS, "collect_grad_tensors replace_grad_tensors RegisterPostBackwardFunction"),
        *places("torch.distributed.fsdp._common_utils", "_collect_grad_tensors _replace_grad_tensors"),
        *places(f"{_GROUPS}:RegisterPostBackwardFunction", "apply forward setup_context"),
        "torch.autograd:Function.apply",
        skips_ops=True,
    ),
    stand_in(
        "gathering",
        "gather_group",
        f"{_GROUPS}:foreach_all_gather",
        *places(_COPIES, "_get_param_all_gather_inputs _get_all_gather_input_metadatas _get_device_handle"),
        *places(_COPIES, "all_gather_copy_in_cuda all_gather_copy_in_default AllGatherResult"),
        *places(_PARAM, "all_gather_inputs _sharded_local_tensor"),
        f"{_PARAMS}:_to_dtype_if_needed",
        f"{_OPS}.all_gather_copy_in",
        "torch:_foreach_copy_",
        op="all_gather_copy_in",
    ),
    stand_in("allocating", "allocate_buffer", f"{_COPIES}:DefaultAllocMixin.allocate", "torch:empty", skips_ops=True),
    stand_in(
        "copying parameters out",
        "copy_group_out",
        f"{_GROUPS}:foreach_all_gather_copy_out",
        *places(_COPIES, "split_with_sizes_copy _wait_all_gather _default_all_gather_output_fn _get_device_handle"),
        *places(_COPIES, "_copy_all_gather_outputs _reassemble_all_gather_outputs"),
        *places(_PARAM, "init_all_gather_outputs alloc_all_gather_outputs all_gather_output_layouts"),
        *places(_PARAMS, "alloc_storage _get_all_gather_output_layout"),
        f"{_OPS}.split_with_sizes_copy",
        op="split_with_sizes_copy",
    ),
    stand_in(
        "unsharding",
        "unshard_group",
        f"{_GROUP}._to_unsharded",
        *_SETTING,
        f"{_GROUP}.is_unsharded",
        *places(_PARAMS, "FSDPParam.to_unsharded set_requires_grad_if_needed"),
    ),
    stand_in(
        "resharding",
        "reshard_group",
        f"{_GROUP}._to_sharded",
        *_SETTING,
        f"{_GROUP}.is_sharded",
        *places(_PARAM, "to_sharded free_unsharded_param free_all_gather_outputs"),
        f"{_PARAMS}:free_storage",
    ),
    stand_in(
        "copying gradients in",
        "copy_gradients_in",
        f"{_COPIES}:foreach_reduce_scatter_copy_in",
        f"{_COPIES}:chunk_cat",
        f"{_OPS}.chunk_cat",
        "torch:_chunk_cat",
        op="chunk_cat",
        releases=RELEASES[:2],
    ),
    stand_in(
        "taking gradients", "local_gradient", f"{_PARAM}._get_grad_inner_tensor", skips_ops=True, releases=RELEASES[1:]
    ),
    stand_in("padding", "padded_size", f"{_COPIES}:_get_dim0_padded_size", releases=RELEASES[:3]),
    stand_in(
        "splitting gradients",
        "split_gradients",
        f"{_COPIES}:_cast_and_view_sharded_grads",
        f"{_COPIES}:_to_dtype_if_needed",
        releases=RELEASES[2:],
    ),
    stand_in(
        "wrapping",
        "wrap_gradient",
        f"{_PARAM}.to_sharded_dtensor",
        *places(_PARAMS, "_from_local_no_grad _get_dtensor_spec_with_dtype"),
        *places("torch.distributed.tensor._api:DTensor", "__new__ __init__"),
        skips_ops=True,
    ),
]
