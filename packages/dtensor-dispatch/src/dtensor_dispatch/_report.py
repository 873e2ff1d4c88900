"""How calls were served, op by op."""

import json as json_module
import os
import sys
from typing import Any, TextIO

from ._stats import stats, tallies
from ._switch import state


def report(*, json: bool = False, rank: int | None = 0, file: TextIO | None = None) -> None:
    """Print hits, misses and fallbacks by op, and the redistributions that ops caused on their own.

    Only `rank` prints, or with None, every rank. No rank communicates.
    """
    if rank in (None, _own_rank()):
        facts = _facts()
        (file or sys.stdout).write((json_module.dumps(facts) if json else _text(facts)) + "\n")
        (file or sys.stdout).flush()


def _own_rank() -> int:
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    # The group is often destroyed before a report at exit.
    last_seen = None if state.planner is None else state.planner.memory.rank
    return int(os.environ.get("RANK", 0)) if last_seen is None else int(last_seen)


def _facts() -> dict[str, Any]:
    total = stats()
    used = [tally for tally in tallies() if tally.hits or tally.misses or tally.fallbacks]
    used.sort(key=lambda tally: (-tally.hits - tally.misses - sum(tally.fallbacks.values()), tally.name))
    moves = [
        {"op": tally.name, "from": source, "to": target, "count": count, "bytes": tally.moved_bytes[source, target]}
        for tally in tallies()
        for (source, target), count in tally.moves.copy().items()
    ]
    return {
        "rank": _own_rank(),
        "hits": total.hits,
        "misses": total.misses,
        "fallbacks": sum(total.fallbacks.values()),
        "plans": total.size,
        "evictions": total.evictions,
        "ops": [{"op": t.name, "hits": t.hits, "misses": t.misses, "fallbacks": t.fallbacks.copy()} for t in used],
        "redistributions": sorted(moves, key=lambda move: -move["bytes"]),
    }


def _text(facts: dict[str, Any]) -> str:
    calls = facts["hits"] + facts["misses"] + facts["fallbacks"]
    lines = [
        f"dtensor-dispatch on rank {facts['rank']}: {facts['hits']} hits, {facts['misses']} misses, "
        f"{facts['fallbacks']} fallbacks ({facts['hits'] / max(calls, 1):.1%} replayed), "
        f"{facts['plans']} plans, {facts['evictions']} evictions"
    ]
    ops, moves = facts["ops"], facts["redistributions"]
    counts = [(op["hits"], op["misses"], sum(op["fallbacks"].values()), op["op"]) for op in ops]
    reasons = [(count, f"{op['op']}: {reason}") for op in ops for reason, count in op["fallbacks"].items()]
    moved = [(move["count"], move["bytes"], f"{move['op']}: {move['from']} to {move['to']}") for move in moves]
    lines += _table(("hits", "misses", "fallbacks", "op"), counts)
    lines += _table(("count", "fallback"), sorted(reasons, reverse=True))
    lines += _table(("count", "local bytes", "redistribution that an op caused"), moved)
    return "\n".join(lines)


def _table(header: tuple[str, ...], rows: list[Any]) -> list[str]:
    return (
        ["", *("".join(f"{cell:>12}" for cell in row[:-1]) + f"  {row[-1]}" for row in (header, *rows))] if rows else []
    )
