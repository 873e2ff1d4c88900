"""The private names with which corrections read torch's decisions, change them, and run ops themselves."""

# ruff: noqa: F401
import contextlib
import copy
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed._functional_collectives import _are_we_tracing as is_tracing
from torch.distributed._local_tensor import maybe_disable_local_tensor_mode
from torch.distributed.tensor._op_schema import OutputSharding, RuntimeSchemaInfo
from torch.distributed.tensor._ops._mask_buffer import MaskBuffer
from torch.distributed.tensor._utils import ExplicitRedistributionContext
from torch.distributed.tensor.placement_types import Placement
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from . import RELEASE, DeviceMesh, DTensor, DTensorSpec, OpSchema, c10d, dispatcher, propagator, redistribution, rules

# They say which arguments, beside the operands, are in the key of an op's cached decision.
KEY_TABLES = (propagator.op_to_schema_info, propagator.op_to_schema_info_for_single_dim_strategy)
handlers: dict[Any, Callable[..., Any]] = dispatcher._custom_op_handlers
_clear_routes: Any = redistribution._gen_transform_infos.cache_clear
DATA: Any = vars(torch._C.TensorBase)["data"]
_members: "weakref.WeakKeyDictionary[DeviceMesh, tuple[int, ...]]" = weakref.WeakKeyDictionary()


def clear_torchs_caches() -> None:
    """`torch.distributed.tensor.debug` has such a function, but needs numpy."""
    propagator.propagate_op_sharding.cache_clear()
    _clear_routes()
    torch._C._clear_DTensor_sharding_propagator_cache()  # type: ignore[attr-defined]


def new_cache(decide: Callable[..., Any]) -> Any:
    return type(propagator.propagate_op_sharding)(decide)


def specs_in(value: Any) -> list[DTensorSpec]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, DTensorSpec)]


def placed(spec: DTensorSpec, placements: Sequence[Placement]) -> DTensorSpec:
    if tuple(placements) == spec.placements:
        return spec
    return DTensorSpec(spec.mesh, tuple(placements), spec.tensor_meta)


def as_folded_unless_reordered(spec: DTensorSpec) -> DTensorSpec:
    """The same spec, unless it claims that its strided shards stand for an order, and there is no such order."""
    if RELEASE < (2, 12) or not spec.use_strided_shard_as_shard_order:
        return spec
    if DTensorSpec._maybe_convert_StridedShard_to_shard_order(spec.placements, spec.mesh) is not None:
        return spec
    return DTensorSpec(spec.mesh, spec.placements, spec.tensor_meta, use_strided_shard_as_shard_order=False)


def with_specs(schema: OpSchema, specs: Sequence[DTensorSpec]) -> OpSchema:
    """The same call on other operands."""
    each = iter(specs)
    arguments = tree_map_only(DTensorSpec, lambda _: next(each), schema.args_schema)
    return OpSchema(schema.op, arguments, schema.kwargs_schema, schema_info=schema.schema_info)


def with_argument(schema: OpSchema, name: str, value: Any, as_keyword: bool) -> OpSchema:
    names = [parameter.name for parameter in schema.op._schema.arguments]
    args = tuple(value if one == name else given for one, given in zip(names, schema.args_schema, strict=False))
    kwargs = {one: value if one == name else given for one, given in schema.kwargs_schema.items()}
    if as_keyword:
        args, kwargs = args[: names.index(name)], kwargs | {name: value}
    return OpSchema(schema.op, args, kwargs, schema_info=schema.schema_info)


def is_keyed_by(schema: OpSchema, keyword: str) -> bool:
    """Whether torch's caches tell calls apart by this argument."""
    return keyword in (getattr(schema.schema_info, "static_kwargkey", None) or ())


def redistributing(sharding: OutputSharding, given: OpSchema, asked: OpSchema) -> OutputSharding:
    """For the call `given`, a decision that was made for the operands of `asked`."""
    if sharding.needs_redistribute:
        return sharding
    wanted = OpSchema(given.op, tuple(specs_in(asked.args_schema)), {})
    wanted._inplace_rewrap_schema_suggestion(given)
    return dataclasses.replace(sharding, redistribute_schema=wanted, needs_redistribute=True)


def wrap(local: torch.Tensor, spec: DTensorSpec) -> DTensor:
    return DTensor(local, spec, requires_grad=False)


def moved(tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    """`redistribute`, as an op does it for its operands: below autograd, and to any placement."""
    source, target = tensor._spec, placed(tensor._spec, placements)
    if target is source:
        return tensor
    return wrap(moved_local(tensor._local_tensor, source, target), target)


def moved_local(local: torch.Tensor, source: DTensorSpec, target: DTensorSpec) -> Any:
    return local if target is source else redistribution.redistribute_local_tensor(local, source, target)


def resize_out(out: DTensor, local: torch.Tensor, spec: DTensorSpec) -> None:
    """As torch does to an `out=` that does not have the result's shape."""
    out._local_tensor.resize_(local.shape).copy_(local)
    set_spec(out, spec)
    reshape_wrapper(out, spec)


def set_spec(tensor: DTensor, spec: DTensorSpec) -> None:
    tensor._spec = spec


def set_contents(tensor: DTensor, local: torch.Tensor, spec: DTensorSpec) -> None:
    tensor._local_tensor, tensor._spec = local, spec


def reshape_wrapper(tensor: DTensor, spec: DTensorSpec) -> None:
    """With the meta kernel, which changes only the sizes of the DTensor itself."""
    had_meta = torch._C._meta_in_tls_dispatch_include()
    with no_dispatch(), torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            tensor.set_(tensor.untyped_storage(), tensor.storage_offset(), spec.shape, spec.stride)  # type: ignore[call-overload]
        finally:
            torch._C._set_meta_in_tls_dispatch_include(had_meta)


def with_dtype(spec: DTensorSpec, dtype: torch.dtype) -> DTensorSpec:
    changed = copy.copy(spec)
    changed.tensor_meta = spec.tensor_meta and spec.tensor_meta._replace(dtype=dtype)
    return changed


def with_last_dim(spec: DTensorSpec, size: int) -> DTensorSpec:
    changed, meta = copy.copy(spec), spec.tensor_meta
    changed.tensor_meta = meta and meta._replace(shape=torch.Size([*meta.shape, size]), stride=(*meta.stride, 0))
    return changed


def compilation() -> Any:
    """The id of the one that this thread is in, or None."""
    return torch._guards.CompileContext.current_compile_id()


def is_making_a_graph() -> bool:
    return compilation() is not None or get_proxy_mode() is not None


def flatten_as(flatten: Callable[[DTensor], Any], tensor: DTensor, spec: DTensorSpec) -> Any:
    before, tensor._spec = tensor._spec, spec
    try:
        return flatten(tensor)
    finally:
        tensor._spec = before


def keyed_by(info: RuntimeSchemaInfo | None, keyword: str) -> RuntimeSchemaInfo:
    info = info or RuntimeSchemaInfo()
    return dataclasses.replace(info, static_kwargkey=[*(info.static_kwargkey or ()), keyword])


def is_named_as_writing(op: Any) -> bool:
    return bool(op._schema.name.endswith("_") or "out" in op._schema.overload_name)


def check_placements_may_change(op: Any) -> None:
    if not rules.may_change_placements_in_place(op):
        raise RuntimeError(f"{op} would change a DTensor's placements in place, which this torch does not allow")


def have_same_groups(left: Any, right: Any) -> bool:
    return bool(getattr(left, "_dim_group_names", None) == getattr(right, "_dim_group_names", None))


def is_slice(mesh: DeviceMesh) -> bool:
    return mesh.size() < mesh._get_root_mesh().size()


def members_of(mesh: DeviceMesh) -> tuple[int, ...]:
    if mesh not in _members:
        with without_modes(), torch._C.DisableTorchFunction():  # a tracer must not see these ops
            _members[mesh] = tuple(mesh.mesh.flatten().tolist())
    return _members[mesh]


@contextlib.contextmanager
def mesh_of_twins() -> Iterator[DeviceMesh]:
    """This process is the second of its two ranks. Its group has a size, and cannot communicate."""
    name, group = "dtensor-dispatch self-check", c10d.ProcessGroup(1, 2)  # type: ignore[call-arg, call-overload]
    mesh: Any = DeviceMesh("cpu", [0, 1], _init_backend=False, _rank=1)
    mesh._dim_group_names = [name]
    torch._C._distributed_c10d._register_process_group(name, group)  # type: ignore[arg-type]
    try:
        yield mesh
    finally:
        torch._C._distributed_c10d._unregister_process_group(name)  # type: ignore[arg-type]


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """By whatever the caller has turned on."""
    with (
        maybe_disable_local_tensor_mode(),
        without_modes(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch._C._DisableAutocast(),
        ExplicitRedistributionContext(enable=False),
    ):
        yield


def flattened_square() -> Any:
    """Of 2 by 2 ranks, with no groups."""
    square: Any = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("a", "b"), _init_backend=False, _rank=3)
    flat = square._flatten_mapping["a_b"] = DeviceMesh("cpu", [0, 1, 2, 3], _init_backend=False, _rank=3)
    flat._layout = flat._layout if RELEASE >= (2, 13) else square._layout.coalesce()
    return square


def world_with_peers() -> Any:
    """The default process group, unless there is none or it is fake."""
    return c10d.GroupMember.WORLD if c10d.is_initialized() and c10d.get_backend() != "fake" else None


def store_of(group: Any) -> Any:
    return c10d._get_process_group_store(group)


def wrap_results(local: Any, spec: Any) -> Any:
    return dispatcher.wrap(local, spec)


def local_arguments(op: Any, args: Any, kwargs: Any, sharding: OutputSharding) -> tuple[Any, Any]:
    """As the local op would get them, for an op that takes no list of tensors."""
    call = describe_call(op, args, kwargs)
    if sharding.needs_redistribute:
        dispatcher.redistribute_local_args(
            call, sharding.redistribute_schema, sharding.use_val_from_redistribute_schema
        )
    return call.local_args, call.local_kwargs


def move_operand(call: Any, place: int, target: DTensorSpec) -> None:
    """Counting the arguments that are tensors."""
    position = [at for at, one in enumerate(call.flat_args_schema) if isinstance(one, DTensorSpec)][place]
    local = moved_local(call.local_args[position], call.flat_args_schema[position], target)
    call.local_args = (*call.local_args[:position], local, *call.local_args[position + 1 :])
    call.flat_args_schema[position] = target


def local_results(op: Any, args: Any, kwargs: Any, sharding: OutputSharding, call: Any = None) -> Any:
    call = call or describe_call(op, args, kwargs)
    call.output_sharding = sharding
    return dispatcher._dispatch_get_local_results_slow_path(op, args, call)


def run_as_decided(op: Any, args: Any, call: Any, sharding: OutputSharding) -> Any:
    """The rest of torch's dispatch, for an op that neither writes nor returns a view."""
    return wrap_results(local_results(op, args, None, sharding, call), sharding.output_spec)


def run_without_handler(op: Any, args: Any, kwargs: Any) -> Any:
    call = describe_call(op, args, kwargs)
    propagator.propagate(call)
    return run_as_decided(op, args, call, call.output_sharding)


def describe_call(op: Any, args: Any, kwargs: Any) -> Any:
    return dispatcher.unwrap_to_op_info(op, args, kwargs)


def decide(op: Any, args: Any) -> Any:
    call = describe_call(op, args, {})
    propagator.propagate(call)
    return call.output_sharding


def infer_results(op: Any, args: Any, kwargs: Any) -> Any:
    """The global shape, strides and dtype of each."""
    return propagator._propagate_tensor_meta(describe_call(op, args, kwargs).schema)
