"""Watching torch choose a strategy. One that wins on cost may lose at another size, so its plan is not carried over."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from ..._patching.patches import Patches
from ..._torch.frames import hidden_from_dynamo
from .. import scope

CHOOSER = "torch.distributed.tensor._sharding_prop:_select_min_cost_strategy"


def install(patches: Patches) -> None:
    patches.wrap(CHOOSER, _watching)


def total_cost(candidate: Any) -> float:
    return float(sum(itertools.chain.from_iterable(candidate.redistribute_cost)))


def _watching(choose: Callable[..., Any]) -> Callable[..., Any]:
    """Removable once torch says whether a strategy won on cost."""

    @hidden_from_dynamo
    def call(strategy: Any, *args: Any, **kwargs: Any) -> Any:
        chosen, others = choose(strategy, *args, **kwargs), strategy.strategies
        # A choice that needs no communication wins at any size, and so does the only possible one.
        is_paid_for = scope.current() and len(others) > 1 and total_cost(chosen) > 0
        if is_paid_for and sum(total_cost(other) < math.inf for other in others) > 1:
            scope.depend_on_sizes()
        return chosen

    return call
