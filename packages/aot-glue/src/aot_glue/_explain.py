"""Which path each graph of a compiled function takes."""

import types
from collections.abc import Iterator
from typing import Any

import torch

from . import _torch
from ._graph import Explanation, Graph
from ._torch_places import DIRECT_ENTRY, IN_PLACE


def explain(compiled: Any) -> list[Explanation]:
    if isinstance(compiled, _torch.OptimizedModule):
        wrapper = _torch.compiled_forward(compiled)
    else:
        wrapper = getattr(compiled, _torch.IN_PLACE, None) or getattr(compiled, "__func__", compiled)
    target = _torch.wrapped_by(wrapper)
    if target is None:
        raise TypeError(f"explain needs the result of aot_glue.compile or torch.compile, got {type(compiled).__name__}")
    module = getattr(target, "__self__", None)
    hooked = False
    if isinstance(module, torch.nn.Module) and target in (module.__call__, _torch.inner_call_of(module)):
        target, hooked = module.forward, _torch.has_hooks_but_fsdps(module)

    entry = getattr(wrapper, "aot_glue_entry", None)
    with _torch.compile_lock:
        graphs = dict.fromkeys(_graphs_of(target.__code__, target.__globals__) if hasattr(target, "__code__") else ())
        if entry is not None:
            entry = entry.current()
            entry.cache.refresh()
            ours = (graph for graph in (*graphs, *entry.graphs) if graph.settings == entry.cache.compiler)
            graphs = dict.fromkeys(ours)
    if entry is None and not graphs and (reason := _why_all_is_stock(compiled, wrapper)):
        return [Explanation("every graph", "stock", reason)]
    return [_explanation(graph, entry, hooked) for graph in sorted(graphs, key=_order)]


def _why_all_is_stock(compiled: Any, wrapper: Any) -> str | None:
    if _torch.context_of(wrapper) is None:  # and so the compiler was out of reach
        return DIRECT_ENTRY.why_off()
    return IN_PLACE.why_off() if wrapper is getattr(compiled, _torch.IN_PLACE, None) else None


def _explanation(graph: Graph, entry: Any, hooked: bool) -> Explanation:
    note = f"; {graph.note}" if graph.note else ""
    if graph.refusal:
        return Explanation(graph.name, "stock", graph.refusal + note)
    call = entry and entry.module_call
    is_sharded = call and call.fsdp_pre_hook()
    if entry is None:
        reason = DIRECT_ENTRY.why_off() or "it is called through torch.compile"
    elif call and call.refusal:
        reason = call.refusal
    elif hooked:
        reason = "the module has hooks, which Dynamo must see"
    elif call and not call.is_unchanged():
        reason = "the way that the module is called has changed"
    elif call and not (is_sharded or call.is_only_forward()):
        reason = "FSDP2 shards the module in a list with others, or Dynamo traces its hooks"
    elif next(_torch.guard_hooks) is not None:
        reason = "Dynamo runs guard collectives"
    elif entry.cache.is_precompiled:
        reason = "Dynamo tries precompiled code first"
    elif any(guarded.graph is graph and guarded.code is not None for guarded in entry.cache.candidates):
        return Explanation(graph.name, "direct", f"the function is one graph{note}")
    else:
        reason = "it is only a part of the function, as after a graph break"
    return Explanation(graph.name, "specialised", reason + note)


def _order(graph: Graph) -> list[int]:
    return [int(part) for part in graph.name.rpartition("[")[2].rstrip("]").split("/") if part.isdigit()]


def _graphs_of(code: types.CodeType, scope: dict[str, Any]) -> Iterator[Graph]:
    for rewritten in [entry.code for entry in _torch.cache_entries(code)]:
        named: list[Any] = [scope.get(name) for name in rewritten.co_names if _is_dynamos(name)]
        for value in (*named, *rewritten.co_consts):
            if (graph := getattr(_torch.innermost_fn(value), "aot_glue_graph", None)) is not None:
                yield graph
            elif isinstance(inner := getattr(value, "__code__", value), types.CodeType):
                yield from _graphs_of(inner, scope)


def _is_dynamos(name: str) -> bool:
    return name.startswith((_torch.GRAPH_PREFIX, _torch.RESUME_PREFIX))
