"""The private names through which the planner asks torch's rules for ops, routes and masks."""

import contextlib
import copy
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import _utils
from torch.distributed.tensor._ops import _view_ops

from . import RELEASE, RULE_TABLES, DTensorSpec, Op, OpSchema, TorchDispatchMode, dispatcher, propagator, redistribution


def global_shape_and_stride(
    local: torch.Tensor, mesh: DeviceMesh, placements: Any
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape, stride = _utils.compute_global_tensor_info(local, mesh, placements)
    return tuple(shape), tuple(stride)


@contextlib.contextmanager
def innermost_mode(mode: TorchDispatchMode) -> Iterator[None]:
    """Unlike `with mode`, this leaves alone the flags that all threads share."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def may_change_placements_in_place(op: Op) -> bool:
    """Before 2.13, any other op raises if it would."""
    if RELEASE >= (2, 13):
        return True
    return op in dispatcher._squeeze_inplace_ops if RELEASE == (2, 12) else op is torch.ops.aten.squeeze_.dim


def rule_module(op: Op) -> str | None:
    """The module that defines the op's sharding rule, or None if it has no rule."""
    for table in RULE_TABLES:
        if (rule := getattr(propagator, table).get(op)) is not None:
            return str(getattr(getattr(rule, "func", rule), "__module__", ""))
    return None


def has_foreign_rule(op: Op) -> bool:
    module = rule_module(op)
    return module is not None and not module.startswith("torch.distributed.tensor._ops")


def op_schema(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpSchema:
    info = propagator.op_to_schema_info.get(op) or propagator.op_to_schema_info_for_single_dim_strategy.get(op)
    return OpSchema(op, args, kwargs, schema_info=info)


def with_fake_arguments(schema: OpSchema, mode: FakeTensorMode) -> OpSchema:
    """Call this outside the mode. Under it, making each operand costs as much as inferring a simple op."""

    def fake(value: Any) -> Any:
        if isinstance(value, DTensorSpec) and (meta := value.tensor_meta):
            blank = torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device="meta")
            device = torch.device(value.mesh.device_type if RELEASE >= (2, 13) else "cpu")  # as stock does
            return mode.fake_tensor_converter.from_meta_and_device(mode, blank, device)
        return type(value)(map(fake, value)) if type(value) in (list, tuple) else value

    prepared, arguments = copy.copy(schema), fake(tuple(schema.args_schema))
    vars(prepared)["gen_fake_args"] = lambda: arguments
    return prepared


def private_propagator(infer: Callable[..., Any], inner: Callable[..., Any]) -> Any:
    """A propagator with torch's rules and none of its caches.

    `infer(stock, schema)` gives output metadata, and `inner(stock, schema)` answers
    for the parts of a decomposed op. `stock` is torch's uncached way to do each.
    """
    own = copy.copy(propagator)
    stock_infer, stock_propagate = own._propagate_tensor_meta_non_cached, own.propagate_op_sharding_non_cached
    own._propagate_tensor_meta_non_cached = own._propagate_tensor_meta = lambda schema: infer(stock_infer, schema)
    own.propagate_op_sharding = lambda schema: inner(stock_propagate, schema)
    if RELEASE >= (2, 12):  # before, the propagator is an argument of each call
        own.decomp_strategy = copy.copy(own.decomp_strategy)
        own.decomp_strategy.sharding_prop = own
    return own


def transforms(source: DTensorSpec, target: DTensorSpec) -> list[Any]:
    """The changes of one placement at a time by which torch goes from `source` to `target`."""
    return redistribution._gen_transform_infos_non_cached(source, target)


class _ResizedTransform(NamedTuple):
    """The fields of torch's record, whose constructor would check them again."""

    mesh_dim: int
    src_dst_placements: tuple[Any, Any]
    logical_shape: list[int]


def resized_transform(transform: Any, shape: list[int]) -> Any:
    return _ResizedTransform(transform.mesh_dim, transform.src_dst_placements, shape)


def merge_transforms(found: list[Any], source: DTensorSpec, target: DTensorSpec) -> list[Any]:
    """With one collective on a flattened mesh in place of several, where torch does that."""
    found = [redistribution._TransformInfo(*one) if isinstance(one, _ResizedTransform) else one for one in found]
    return redistribution._optimize_transform_infos(found, source.mesh, source.placements, target.placements)


def always_searches_paths() -> bool:
    """Whether torch has been told to find every route by its cost."""
    return bool(redistribution._FORCE_MIN_COST_REDISTRIBUTION_PLAN)


def use_up_mask(placement: Any, rows: torch.Tensor) -> None:
    if placement.mask_buffer.data is None:
        raise AssertionError("the result of a lookup in a sharded table can be reduced only once")  # stock's class
    placement.mask_buffer.apply_mask(rows)
    placement.mask_buffer.release_mask()


def is_inferring_shapes() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def norm_order(placement: Any) -> Any:
    """Of a partial norm."""
    return placement.norm_type


def group_name(mesh: DeviceMesh, mesh_dim: int) -> str:
    return mesh._dim_group_names[mesh_dim]


def sizes_of_view(count: int, sizes: Any) -> Any:
    """As `view` reads them, for a tensor of so many elements."""
    return _view_ops.infer_size(count, _view_ops.normalize_sizes(sizes))


def view_keeping_ends(before: Any, after: Any) -> tuple[Any, ...]:
    """In torch's terms. From either end, the dimensions are the operand's while their sizes agree. The rest are new."""
    first = len(list(itertools.takewhile(bool, map(operator.eq, before, after))))
    last = len(list(itertools.takewhile(bool, map(operator.eq, before[first:][::-1], after[first:][::-1]))))
    kept = list(map(_view_ops.InputDim, range(len(before))))
    return (*kept[:first], *map(_view_ops.NewDim.new, after[first : len(after) - last]), *kept[len(kept) - last :])
