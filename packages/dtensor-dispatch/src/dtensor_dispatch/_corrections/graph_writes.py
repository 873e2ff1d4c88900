"""A compiled graph writes to the local tensors of its inputs, so no DTensor op tells a redistributed view of it."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from .._torch import DTensor, decisions, graphs, storages
from . import copies, kinds, views

_NAME = "A compiled graph"


def written_inputs(graph: torch.fx.GraphModule) -> list[int]:
    """The places of the DTensors that Dynamo's graph writes to, through any alias."""
    examples = decisions.tree_leaves([graphs.example_of(node) for node in graph.graph.nodes])
    written = {_memory_of(one) for one in examples if isinstance(one, DTensor) and storages.version_of(one)}
    inputs = map(graphs.example_of, graph.graph.find_nodes(op="placeholder"))
    return [place for place, one in enumerate(inputs) if isinstance(one, DTensor) and _memory_of(one) in written]


def _memory_of(tensor: DTensor) -> int:
    return copies.address_of(_torch.local_of(tensor))


def passing_writes_on(stock: Callable[..., Any]) -> Callable[..., Any]:
    def compile_graph(tracer: Any, graph: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        places = written_inputs(graph) if views.are_followed() else []
        compiled = stock(tracer, graph, *args, **kwargs)
        runs_dtensor_ops = isinstance(getattr(compiled, "__self__", compiled), torch.fx.GraphModule)
        return _followed(compiled, places) if places and not runs_dtensor_ops else compiled

    return compile_graph


def _followed(compiled: Callable[..., Any], places: list[int]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        if not copies.real.copies:
            return compiled(*inputs)
        written = {address: inputs[at] for at in places if (address := views.address_of_real(inputs[at]))}
        if written and kinds.is_on(kinds.Kind.COPIED_VIEW):
            _refuse_aliases(list(written), list(filter(None, map(views.address_of_real, inputs))))
        results = compiled(*inputs)
        for tensor in written.values():
            views.after_write_to(_NAME, tensor)
        return results

    attributes = getattr(compiled, "__dict__", {})
    vars(run).update({name: value for name, value in attributes.items() if not name.startswith("_")})
    return run


def _refuse_aliases(written: list[int], given: list[int]) -> None:
    """torch raises too if DTensors that really share memory are the inputs of a graph that writes to one."""
    if any(copies.real.are_related(one, other) for one in written for other in given):
        raise RuntimeError(
            f"{_NAME} writes to a DTensor, and is also given a redistributed view of the same values, which it would "
            "take for another tensor. Pass the base alone and take the view inside the function, or clone() the view."
        )
