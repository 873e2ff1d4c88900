"""Measuring the caller's own step, on stock and with us."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TextIO

from .._engine import tally
from .._runtime import choices, switch
from .facts import own_rank

_WARM_UP = 3  # a layer's forward and its backward are planned in turn


@dataclass(frozen=True)
class Comparison:
    """This rank's figures for one step."""

    stock_seconds: float
    """The median on stock."""
    seconds: float
    """The median with us."""
    speedup: float
    """The median, over the rounds, of stock's time divided by ours."""
    spread: tuple[float, float]
    """The least and the greatest speedup of any round."""
    stock_collectives: float | None
    """On stock, by the process groups' own count. None if they keep none."""
    collectives: float | None
    """With us."""
    calls: int
    """How often the step was run."""

    def __str__(self) -> str:
        least, most = self.spread
        text = (
            f"a step takes {1000 * self.stock_seconds:,.2f} ms on stock and {1000 * self.seconds:,.2f} ms with us: "
            f"{self.speedup:.2f} times as fast ({least:.2f} to {most:.2f} over the rounds)"
        )
        if self.collectives is None or self.stock_collectives is None:
            return text
        return f"{text}, with {self.collectives:g} collectives in place of {self.stock_collectives:g}"


def compare(
    step: Callable[[], object],
    *,
    rounds: int = 3,
    steps: int = 5,
    merge_collectives: bool | None = None,
    rank: int | None = 0,
    file: TextIO | None = None,
) -> Comparison:
    """Time `step` on stock and with us, in turn, and print and return the figures. Call this on every rank.

    The step really runs, and changes whatever it changes: in each round and on each side, three times to warm up, and
    then `steps` times by the clock. Stock has no corrections. Afterwards we are on or off as before.

    Only `rank` prints, or with None, every rank.
    """
    if not callable(step):
        raise TypeError(f"compare() takes a function that runs one step, got {type(step).__name__}")
    for name, count in (("rounds", rounds), ("steps", steps)):
        if type(count) is not int or count < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, got {count!r}")
    merges, calls = choices.merging(merge_collectives), 2 * rounds * (_WARM_UP + steps)

    def say(text: str) -> None:
        if rank in (None, own_rank()):
            print(f"dtensor-dispatch on rank {own_rank()}: {text}", file=file or sys.stdout, flush=True)

    say(f"your step really runs now, {calls} times, and half of them on stock, which has no corrections")
    stock, ours = [], []
    for _ in range(rounds):
        with switch.turned_off():
            stock.append(_measure(step, steps))
        with switch.enabled(merge_collectives=merges):
            ours.append(_measure(step, steps))
            was_on = switch.is_enabled()
    speedups = [theirs[0] / own[0] for theirs, own in zip(stock, ours, strict=True)]
    result = Comparison(
        stock_seconds=statistics.median(seconds for seconds, _ in stock),
        seconds=statistics.median(seconds for seconds, _ in ours),
        speedup=statistics.median(speedups),
        spread=(min(speedups), max(speedups)),
        stock_collectives=stock[-1][1],
        collectives=ours[-1][1],
        calls=calls,
    )
    say(f"{result}{'' if was_on else '. The loop was off on this rank'}")
    tally.comparison = result
    return result


def _measure(step: Callable[[], object], count: int) -> tuple[float, float | None]:
    """The seconds and the collectives of one. The device is waited for only at the ends, as in a real run."""
    for _ in range(_WARM_UP):
        step()
    _wait_for_device()
    sent, began = _collectives_so_far(), time.perf_counter()
    for _ in range(count):
        step()
    _wait_for_device()
    seconds, now = time.perf_counter() - began, _collectives_so_far()
    return seconds / count, None if sent is None or now is None else (now - sent) / count


def _wait_for_device() -> None:
    import torch

    module = torch.get_device_module() if torch.accelerator.is_available() else None
    if module is not None and getattr(module, "is_initialized", lambda: True)():  # a job on the CPU must not start it
        torch.accelerator.synchronize()


def _collectives_so_far() -> int | None:
    from .._torch import collectives_so_far

    with contextlib.suppress(RuntimeError):  # a backend that does not count
        return collectives_so_far()
    return None
