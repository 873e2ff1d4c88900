"""The names behind torch's choice of a strategy: how it lists the candidates, prices them and picks one."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch.distributed.tensor._op_schema import OpStrategy
from torch.distributed.tensor._ops import utils as rule_tools

from ..._torch import DTensorSpec
from ..._torch.rules import always_searches_paths

__all__ = ["OpStrategy"]

# A path finder adds the placements of each target to these sets, and from then on tries paths that lead through them.
_HISTORY = ("strided_shard_placements_in_target", "partial_reduce_ops_in_target")


def says_no_candidate(error: RuntimeError) -> bool:
    """Before 2.16, an expansion whose filters leave no candidate raises only for an in-place op."""
    return any(words in str(error) for words in ("require placement changes", "no valid sharding strategy"))


def cost(source: DTensorSpec, placements: Sequence[Any]) -> float:
    """Of going to these placements, in the default order of shards."""
    target = DTensorSpec(source.mesh, tuple(placements), source.tensor_meta, use_strided_shard_as_shard_order=False)
    return float(rule_tools.redistribute_cost(source, target))


def goes_straight(source: DTensorSpec) -> bool:
    """Whether torch takes this spec to plain placements by a fixed rule, and not by searching for a path."""
    return not always_searches_paths() and bool(DTensorSpec.is_default_device_order(source.shard_order))


def history(finder: Any) -> Hashable:
    """All that earlier searches changed in a path finder. The order counts, since it breaks ties."""
    return tuple(repr(getattr(finder, name)) for name in _HISTORY)
