"""The names behind torch's choice of a strategy: how it lists the candidates, prices them and picks one."""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import _collective_utils, _sharding_prop
from torch.distributed.tensor._op_schema import OpStrategy
from torch.distributed.tensor._ops import utils as rule_tools

from .._errors import PACKAGE
from . import (
    DeviceMesh,
    DTensorSpec,
    OpSchema,
    TensorMeta,
    propagator,
    redistribution,
)
from .rules import STRATEGY_CHOOSER, always_searches_paths, op_schema

__all__ = ["OpStrategy"]

_EXPAND = "expand_to_full_mesh_op_strategy"
_CACHED_FUNCTION = type(functools.cache(len))
# How an expansion says that its filters left no candidate. Before 2.16, it says so only for an in-place op.
_NO_CANDIDATE = ("in-place operations that require placement changes", "no valid sharding strategy")

EXPANDER = (rule_tools, _EXPAND)
# torch's modules of rules that have their own name for it.
EXPANDERS = [
    (module, _EXPAND)
    for name, module in list(sys.modules.items())
    if name.startswith("torch.distributed.tensor._ops.") and _EXPAND in vars(module)
]

PathFinder: Any = redistribution.DTensorRedistributePlanner
# A path finder adds the placements of each target to these sets, and from then on tries paths that lead through them.
_HISTORY = ("strided_shard_placements_in_target", "partial_reduce_ops_in_target")
_OTHER_FIELDS = ("device_mesh", "dtensor_meta", "tensor_dimension", "cost_function")


def _present(owner: object, names: str) -> list[tuple[object, str]]:
    return [(owner, name) for name in names.split() if hasattr(owner, name)]


_BEHIND_A_CHOICE = [
    STRATEGY_CHOOSER,
    *EXPANDERS,
    *_present(_sharding_prop, "_select_min_redistribute_cost _propagate_use_strided_shard_flag"),
    *_present(rule_tools, "generate_redistribute_costs redistribute_cost is_tensor_shardable"),
    *_present(_collective_utils, "_compute_placement_transition_cost spec_to_bytes"),
    *_present(_collective_utils, "allgather_cost allreduce_cost reduce_scatter_cost"),
    *_present(_collective_utils.MeshTopoInfo, "build_from_mesh"),
    *_present(redistribution, "_gen_transform_infos _gen_transform_infos_non_cached"),
    *_present(redistribution, "get_redistribute_planner one_step_redistribute_cost"),
    *_present(PathFinder, "__init__ setup_cost_callbacks get_next_state find_min_cost_path"),
    *_present(PathFinder, "generate_graph_based_transform_infos generate_greedy_transform_infos"),
]


def is_torchs(function: Any) -> bool:
    """Whether it is torch's own, behind any cache or wrapper of ours."""
    # By its globals, because a wrapper often takes the name and the module of what it wraps.
    module = str(getattr(function, "__globals__", {}).get("__name__"))
    if type(function) is _CACHED_FUNCTION or module.startswith(f"{PACKAGE}."):
        return is_torchs(getattr(function, "__wrapped__", None))
    return module.startswith("torch.")


def are_unpatched() -> bool:
    return all(is_torchs(getattr(owner, name, None)) for owner, name in _BEHIND_A_CHOICE)


def says_no_candidate(error: RuntimeError) -> bool:
    return any(words in str(error) for words in _NO_CANDIDATE)


def choose(candidates: list[Any], schema: OpSchema | None) -> Any:
    chooser: Callable[..., Any] = getattr(*STRATEGY_CHOOSER)
    return chooser(OpStrategy(candidates), schema)


def with_strategies(schema: OpSchema) -> Any:
    """The schema as a rule gets it."""
    return propagator._wrap_with_op_strategy(schema)


def cost(source: DTensorSpec, placements: Sequence[Any]) -> float:
    """Of going to these placements, in the default order of shards."""
    target = DTensorSpec(source.mesh, tuple(placements), source.tensor_meta, use_strided_shard_as_shard_order=False)
    return float(rule_tools.redistribute_cost(source, target))


def goes_straight(source: DTensorSpec) -> bool:
    """Whether torch takes this spec to plain placements by a fixed rule, and not by searching for a path."""
    return not always_searches_paths() and bool(DTensorSpec.is_default_device_order(source.shard_order))


def has_known_fields(finder: Any) -> bool:
    return bool(vars(finder).keys() == {*_HISTORY, *_OTHER_FIELDS})


def history(finder: Any) -> Hashable:
    """All that earlier searches changed in a path finder. The order counts, since it breaks ties."""
    return tuple(repr(getattr(finder, name)) for name in _HISTORY)


def mesh_without_groups(ranks: list[list[int]]) -> DeviceMesh:
    return DeviceMesh("cpu", ranks, _init_backend=False, _rank=0)


def example_sum(mesh: DeviceMesh, shape: tuple[int, int], *operands: Sequence[Any]) -> OpSchema:
    meta = TensorMeta(torch.Size(shape), (shape[1], 1), torch.float32)
    return op_schema(torch.ops.aten.add.Tensor, tuple(DTensorSpec(mesh, tuple(given), meta) for given in operands), {})
