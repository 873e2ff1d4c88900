"""The private names with which corrections read torch's decisions, change them, and run ops themselves."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._functional_collectives import _are_we_tracing as is_tracing
from torch.distributed.tensor._decompositions import DecompShardingStrategy
from torch.distributed.tensor._op_schema import OutputSharding
from torch.distributed.tensor.debug import _clear_sharding_prop_cache as clear_torchs_caches
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from . import DeviceMesh, DTensor, DTensorSpec, OpSchema, Placement, dispatcher, propagator, redistribution

__all__ = ["OutputSharding", "clear_torchs_caches", "is_tracing", "tree_leaves", "tree_map_only", "without_modes"]

DECIDE = (type(propagator), "propagate_op_sharding_non_cached")
CACHED_DECIDE = (propagator, "propagate_op_sharding")
# torch calls this for each call that is not in its cache. It caches a decision, and takes all else for the result.
ON_MISS = (type(dispatcher), "_propagate_op_sharding_dispatch_slow_path")
# And this at the end of each op that writes.
AFTER_WRITE: Any = type(dispatcher)._dispatch_fast_path_python_tail
MERGE = (redistribution, "_optimize_transform_infos")
CANDIDATES = (DecompShardingStrategy, "_get_candidate_placements")  # a static method
handlers: dict[Any, Callable[..., Any]] = dispatcher._custom_op_handlers
read_number: Any = torch.ops.aten._local_scalar_dense.default


def new_cache(decide: Callable[..., Any]) -> Any:
    return type(getattr(*CACHED_DECIDE))(decide)


def compile_cache_keys() -> Iterator[tuple[type, str]]:
    """The constructor of what torch hashes to find a traced graph on disk."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails

    yield AOTAutogradCacheDetails, "__init__"


def specs_in(value: Any) -> list[DTensorSpec]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, DTensorSpec)]


def placed(spec: DTensorSpec, placements: Sequence[Placement]) -> DTensorSpec:
    if tuple(placements) == spec.placements:
        return spec
    return DTensorSpec(spec.mesh, tuple(placements), spec.tensor_meta)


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
    return wrap(redistribution.redistribute_local_tensor(tensor._local_tensor, source, target), target)


def resize_out(out: DTensor, local: torch.Tensor, spec: DTensorSpec) -> None:
    """As torch does to an `out=` that does not have the result's shape."""
    out._local_tensor.resize_(local.shape).copy_(local)
    out._spec = spec


def has_default_order(spec: DTensorSpec) -> bool:
    return bool(spec.shard_order == DTensorSpec(spec.mesh, spec.placements).shard_order)


def ranks_of(line: DeviceMesh) -> list[int]:
    """Without a tensor op, which a tracer would see."""
    return list(line._flatten_rank_map) if line.size() == len(line._flatten_rank_map) else []


def base_of(tensor: torch.Tensor) -> Any:
    return tensor._base


def replay_views(view: torch.Tensor, base: torch.Tensor) -> Any:
    """Take of `base` the views that made `view`."""
    return view._view_func_unsafe(base)


def shares_memory(left: Any, right: Any) -> bool | None:
    """For local tensors, real or traced. None if that cannot be told."""
    left, right = (
        one.elem if isinstance(one, AsyncCollectiveTensor | FunctionalTensor) else one for one in (left, right)
    )
    if not {type(left), type(right)} <= {torch.Tensor, torch.nn.Parameter, FakeTensor}:
        return None
    return bool(torch._C._is_alias_of(left, right))  # type: ignore[attr-defined]


def run_as_decided(op: Any, args: Any, call: Any, sharding: OutputSharding) -> Any:
    """The rest of torch's dispatch, for an op that neither writes nor returns a view."""
    call.output_sharding = sharding
    return dispatcher.wrap(dispatcher._dispatch_get_local_results_slow_path(op, args, call), sharding.output_spec)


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
