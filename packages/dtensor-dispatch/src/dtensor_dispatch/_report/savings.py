"""A rough estimate of the host's time that the loop has saved: for each sort of call, a count times a typical saving.

The savings were fitted together, to whole training steps in the benchmarks, so none is the price of a call alone.
What we leave out is nearly all Python, so they are scaled by how fast this interpreter is.
"""

import collections
import functools
import time
from typing import TYPE_CHECKING

from .._runtime.switch import state
from .stats import all_counters

if TYPE_CHECKING:
    from .._engine._native import Counters

# Microseconds, on a machine that runs `_sample_of_python` in `_SAMPLE_SECONDS`.
_SAVED = {
    "op": 7.0,
    "op that writes or views": 44.0,
    "composite op": 160.0,
    "layer": 290.0,
    "boundary": 180.0,
    "redistribution": 40.0,
    "list element": 2.0,
    "new size": 1150.0,
    "stand-in": 18.0,
}
_SAMPLE_SECONDS = 152e-6
_COMPOSITES = ("aten.linear.", "aten.matmul.", "aten.layer_norm.", "aten.rms_norm.", "composite backward")


def seconds_saved() -> float:
    calls = calls_by_sort()
    is_served = calls["stand-in"] or any(one.hits for one in all_counters())  # a miss may redistribute too
    saved = sum(_SAVED[sort] * count for sort, count in calls.items()) if is_served else 0
    return saved and 1e-6 * saved * _slowness()


def calls_by_sort() -> collections.Counter[str]:
    calls: collections.Counter[str] = collections.Counter()
    for one in all_counters():
        calls[_sort_of(one)] += one.hits
        calls["redistribution"] += sum(one.redistributions.copy().values())
        calls["new size"] += one.resized if "." in one.name else 0
    if state.native is not None:
        calls["list element"], calls["stand-in"] = state.native.uncounted_work()
    return calls


def _sort_of(counters: "Counters") -> str:
    if counters.name.startswith(_COMPOSITES):
        return "composite op"
    if "." in counters.name:
        return "op that writes or views" if counters.aliases else "op"
    if counters.name.endswith("Parallel"):
        return "layer"
    return "redistribution" if counters.name.startswith(("redistribute", "full_tensor")) else "boundary"


@functools.cache
def _slowness() -> float:
    """The quickest of several, since other threads may interrupt."""
    times = []
    for _ in range(15):
        began = time.perf_counter()
        _sample_of_python()
        times.append(time.perf_counter() - began)
    return min(times) / _SAMPLE_SECONDS


def _sample_of_python() -> None:
    for number in range(100):
        chain = collections.ChainMap({"stride": (2, 1)}, {"shape": (number, 2)})
        tuple(isinstance(size, int) for size in chain["shape"])
