"""A quicker first step: torch chooses its strategy from a shortlist, and prices each redistribution once.

Removable once torch looks for the cheapest strategy without listing them all.
"""

import inspect
from collections.abc import Callable
from typing import Any

from ..._engine import scope
from ..._engine.ops import propagation
from ..._engine.records import OpCall
from ..._engine.shapes.choices import CHOOSER
from ..._patching.feature import Feature
from ..._patching.fingerprint import locate, places, stored_at
from ..._patching.patches import Patches
from ..._torch import rules
from ..._torch.frames import hidden_from_dynamo
from . import prices
from .shortlists import Expansion, Pruning

_TENSOR = "torch.distributed.tensor"
EXPANDER = f"{_TENSOR}._ops.utils:expand_to_full_mesh_op_strategy"


def _install(patches: Patches) -> None:
    stock, (_, name) = stored_at(EXPANDER), locate(EXPANDER)
    patches.wrap(EXPANDER, _pruning)
    for _, module in inspect.getmembers(stored_at(f"{_TENSOR}:_ops"), inspect.ismodule):
        if vars(module).get(name) is stock:  # it has imported the name
            patches.set(module, name, stored_at(EXPANDER))
    patches.wrap(CHOOSER, _checking_choice)
    patches.set(scope, "prepare_path_finder", _remember_paths)
    patches.set(propagation, "start_pruning", _start)


PRUNING = Feature(
    "pruning",
    _install,
    replaces=(EXPANDER,),
    mirrors=places(f"{_TENSOR}._sharding_prop", "_select_min_cost_strategy _select_min_redistribute_cost")
    + places(f"{_TENSOR}._sharding_prop", "_propagate_use_strided_shard_flag")
    + places(f"{_TENSOR}._ops.utils", "expand_to_full_mesh_op_strategy")
    + places(f"{_TENSOR}._ops.utils", "generate_redistribute_costs redistribute_cost is_tensor_shardable")
    + places(
        f"{_TENSOR}._collective_utils",
        """_compute_placement_transition_cost spec_to_bytes allgather_cost allreduce_cost reduce_scatter_cost
        MeshTopoInfo.build_from_mesh""",
    )
    + places(
        f"{_TENSOR}._redistribute",
        "_gen_transform_infos _gen_transform_infos_non_cached get_redistribute_planner one_step_redistribute_cost",
    )
    + places(
        f"{_TENSOR}._redistribute:DTensorRedistributePlanner",
        """__init__ setup_cost_callbacks get_next_state _get_shard_to_partial_target_states find_min_cost_path
        generate_graph_based_transform_infos generate_greedy_transform_infos""",
    ),
    wraps=(CHOOSER,),
)
FEATURES = [PRUNING]


def _start(call: OpCall) -> Pruning | None:
    is_usual = PRUNING.holds() and not rules.has_foreign_rule(call.signature.op) and not rules.always_searches_paths()
    return Pruning(prefers_staying=not call.signature.elementwise_lists) if is_usual else None


def _pruning(expand: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    def call(*args: Any, **options: Any) -> Any:
        pruning = (current := scope.current()) and current.pruning
        if pruning and len(args) == 3 and type(args[2]) is list and not rules.has_foreign_rule(args[1].op):
            with scope.planning():  # so that if torch must list them all after all, its path finders have seen nothing
                shortlist = pruning.shorten(Expansion(expand, args[0], args[1], args[2], options))
            if shortlist is not None:
                return shortlist
        return expand(*args, **options)

    return call


def _checking_choice(choose: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    def call(*args: Any, **kwargs: Any) -> Any:
        chosen = choose(*args, **kwargs)
        if (current := scope.current()) and current.pruning:
            current.pruning.see_choice(*args, **kwargs)
        return chosen

    return call


def _remember_paths(finder: Any) -> None:
    if (current := scope.current()) and not current.exhaustive and PRUNING.holds():
        prices.remember_paths(finder)
