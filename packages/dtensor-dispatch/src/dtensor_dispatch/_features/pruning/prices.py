"""What torch found out about redistributions while it made one plan, kept for the next.

A key holds all that torch's answer depends on, so a rank that remembers and one that asks again agree. It is made of
text, numbers and core values, and so keeps no mesh alive. Flattened meshes play no part: torch merges steps later.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from ... import _torch
from ..._core import bridge
from ..._engine.lru import Lru
from . import strategies

# Of exactly these classes, a placement has no state, and its repr says all about it.
PLAIN_PLACEMENTS = frozenset({_torch.Replicate, _torch.Shard, _torch.Partial, _torch.StridedShard})

known: Lru[Any] = Lru()


def costs_from(source: _torch.DTensorSpec, placements: dict[str, Any]) -> Callable[[tuple[str, ...]], float]:
    """The cost of each target, given as the reprs of its placements. torch must go straight to it from `source`."""
    start = _tensor(source.mesh, source.tensor_meta), repr(source.placements)

    @functools.cache
    def cost(target: tuple[str, ...]) -> float:
        found: float | None = known.get((start, target))
        if found is None:
            found = strategies.cost(source, [placements[name] for name in target])
            known.put((start, target), found)
        return found

    return cost


def remember_paths(finder: Any) -> None:
    """Have one of torch's path finders search once for each path, and price the steps from each layout once."""
    search, steps_from = finder.find_min_cost_path, finder.get_next_state
    steps: dict[Hashable, dict[Any, float]] = {}
    history: Hashable = None

    def find_min_cost_path(start: Any, end: Any) -> list[Any]:
        nonlocal history
        if history != (now := strategies.history(finder)):
            steps.clear()
            history = now
        if not PLAIN_PLACEMENTS.issuperset(map(type, start.placements + end.placements)):
            return list(search(start, end))
        ends = [(repr(state.placements), state.tensor_dim_to_mesh_dim) for state in (start, end)]
        key = _tensor(finder.device_mesh, finder.dtensor_meta), history, *ends
        if (path := known.get(key)) is None:
            path = search(start, end)
            known.put(key, path)
        return list(path)

    def get_next_state(*layout: Hashable) -> dict[Any, float]:
        if (found := steps.get(layout)) is None:
            found = steps[layout] = steps_from(*layout)
        return found.copy()  # the search may add to it

    finder.find_min_cost_path, finder.get_next_state = find_min_cost_path, get_next_state


def _tensor(mesh: _torch.DeviceMesh, meta: Any) -> Hashable:
    return bridge.mesh_from_torch(mesh), tuple(meta.shape), meta.dtype
