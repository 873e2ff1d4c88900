"""How calls were served, op by op."""

import json as json_module
import os
import sys
from typing import Any, TextIO

from .._corrections import kinds
from .stats import Stats, all_counters, stats
from .switch import state


def report(*, json: bool = False, rank: int | None = 0, file: TextIO | None = None) -> None:
    """Print hits, misses and fallbacks by op, the corrections, and the redistributions that ops caused on their own.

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
    return int(os.environ.get("RANK", 0)) if state.last_rank is None else state.last_rank


def _facts() -> dict[str, Any]:
    total = stats()
    used = [one for one in all_counters() if one.hits or one.misses or one.fallbacks]
    used.sort(key=lambda one: (-one.hits - one.misses - sum(one.fallbacks.values()), one.name))
    redistributions = [
        {"op": one.name, "from": source, "to": target, "count": count, "bytes": one.redistributed_bytes[source, target]}
        for one in all_counters()
        for (source, target), count in one.redistributions.copy().items()
    ]
    return {
        "rank": _own_rank(),
        "hits": total.hits,
        "misses": total.misses,
        "fallbacks": sum(total.fallbacks.values()),
        "plans": total.size,
        "evictions": total.evictions,
        "ops": [
            {"op": one.name, "hits": one.hits, "misses": one.misses, "fallbacks": one.fallbacks.copy()} for one in used
        ],
        "redistributions": sorted(redistributions, key=lambda row: -row["bytes"]),
        "taken_apart": [
            {"op": name, "reason": reason, "count": count} for (name, reason), count in total.taken_apart.items()
        ],
        "corrections": [
            {"op": op, "fault": kind.value, "corrected": corrected}
            for (kind, op), corrected in _corrections(total).items()
        ],
    }


def _corrections(total: Stats) -> dict[tuple[kinds.Kind, str], bool]:
    """The loop avoids a shared mask merely by falling back, which leaves nothing for a correction to note."""
    kind = kinds.Kind.SHARED_MASK
    return {(kind, op): True for op, reason in total.fallbacks if reason.endswith(kind.value)} | kinds.applied


def _text(facts: dict[str, Any]) -> str:
    calls = facts["hits"] + facts["misses"] + facts["fallbacks"]
    lines = [
        f"dtensor-dispatch on rank {facts['rank']}: {facts['hits']} hits, {facts['misses']} misses, "
        f"{facts['fallbacks']} fallbacks ({facts['hits'] / max(calls, 1):.1%} replayed), "
        f"{facts['plans']} plans, {facts['evictions']} evictions"
    ]
    ops, redistributions = facts["ops"], facts["redistributions"]
    counts = [(op["hits"], op["misses"], sum(op["fallbacks"].values()), op["op"]) for op in ops]
    reasons = [(count, f"{op['op']}: {reason}") for op in ops for reason, count in op["fallbacks"].items()]
    caused = [(row["count"], row["bytes"], f"{row['op']}: {row['from']} to {row['to']}") for row in redistributions]
    apart = [(row["count"], f"{row['op']}: {row['reason']}") for row in facts["taken_apart"]]
    faults = [
        ("corrected" if row["corrected"] else "warned", f"{row['op']}: {row['fault']}") for row in facts["corrections"]
    ]
    lines += _table(("outcome", "fault of torch's"), faults)
    lines += _table(("hits", "misses", "fallbacks", "op"), counts)
    lines += _table(("count", "fallback"), sorted(reasons, reverse=True))
    lines += _table(("count", "taken apart"), sorted(apart, reverse=True))
    lines += _table(("count", "local bytes", "redistribution that an op caused"), caused)
    return "\n".join(lines)


def _table(header: tuple[str, ...], rows: list[Any]) -> list[str]:
    return (
        ["", *("".join(f"{cell:>12}" for cell in row[:-1]) + f"  {row[-1]}" for row in (header, *rows))] if rows else []
    )
