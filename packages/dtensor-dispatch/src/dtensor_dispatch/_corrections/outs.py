"""Calls with an `out=` that need a correction. They run on whole tensors.

Asked to decide again, torch would shard the operands to suit `out`, and its caches may not tell one `out` from another.
"""

import functools
from typing import Any

from .. import _torch
from .._engine.ops.effects import written_parameters
from .._torch import DTensor, DTensorSpec, decisions
from .decisions import Decision, Handled
from .kinds import Kind
from .shares import replicated
from .writes import store


def review(decision: Decision, kind: Kind) -> Handled | None:
    names = [name for _, name in written_parameters(decision.op)]
    shapes = [getattr(decision.schema.kwargs_schema.get(name), "shape", None) for name in names]
    if not names or shapes != [result.shape for result in decision.results]:
        return None
    return Handled(kind, functools.partial(_on_whole_tensors, dict(zip(names, decision.results, strict=True)), kind))


def _whole(spec: DTensorSpec) -> DTensorSpec:
    return replicated(spec, range(spec.mesh.ndim))


def _gathered(tensor: DTensor) -> Any:
    return _torch.local_of(decisions.moved(tensor, _whole(_torch.spec_of(tensor)).placements))


def _on_whole_tensors(results: dict[str, DTensorSpec], kind: Kind, op: _torch.Op, args: Any, kwargs: Any) -> Any:
    outs = {name: kwargs[name] for name in results}
    others = {name: value for name, value in kwargs.items() if name not in outs}
    args, others = decisions.tree_map_only(DTensor, _gathered, (args, others))
    wholes = {name: _torch.local_of(out).new_empty(results[name].shape) for name, out in outs.items()}
    op(*args, **others, **wholes)
    for name, out in outs.items():
        if out.shape == wholes[name].shape:
            store(op, out, decisions.wrap(wholes[name], _whole(_torch.spec_of(out))), kind)
        else:  # the decision was made for another
            decisions.resize_out(out, wholes[name], _whole(results[name]))
    return next(iter(outs.values())) if len(outs) == 1 else tuple(outs.values())
