"""Results that are views of DTensors are taken outside the graph, by the calls that the user wrote.

AOTAutograd would make them again with `as_strided`, which DTensor rejects.
"""

import collections
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from . import _torch


def take_out(graph_module: GraphModule) -> Callable[..., Any] | None:
    """Have the graph return the views' bases. The result, if any, makes the outputs of its results and its inputs."""
    graph = graph_module.graph
    end = graph.output_node()
    outputs: list[Any] = list(end.args[0])  # type: ignore[arg-type]
    bases = {output: _base(output) for output in outputs if isinstance(output, Node) and _is_dtensor(output)}
    sharers = collections.Counter(bases.values())
    moved = {
        output
        for output, base in bases.items()
        if _example(output) is not _example(base) and (_is_input(base) or sharers[base] > 1)
    }
    if not moved or any(map(_reshapes_in_place, graph.nodes)):
        return None

    after, inputs = Graph(), graph.find_nodes(op="placeholder")
    results, given = after.placeholder("results"), after.placeholder("inputs")
    kept: list[Any] = []
    made: dict[Node, Node] = {}

    def from_graph(value: Any) -> Node:
        kept.append(value)
        return after.call_function(operator.getitem, (results, len(kept) - 1))

    def remake(node: Node) -> Node:
        if node not in made:
            source = _source(node)
            if node.op == "placeholder":
                made[node] = after.call_function(operator.getitem, (given, inputs.index(node)))
            elif source is None:
                made[node] = from_graph(node)
            else:
                made[node] = remake(source) if _is_write(node) else after.node_copy(node, remake)
        return made[node]

    shared = {bases[output] for output in moved}
    after.output([remake(one) if one in bases and bases[one] in shared else from_graph(one) for one in outputs])
    end.args = (tuple(kept),)
    for node in reversed(graph.nodes):  # a view may redistribute, which must not happen twice
        if node in made and not node.users and _source(node) is not None and not _is_write(node):
            graph.erase_node(node)
    graph_module.recompile()
    return GraphModule(torch.nn.Module(), after).forward


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_dtensor(node: Node) -> bool:
    return _torch.DTensor is not None and isinstance(_example(node), _torch.DTensor)


def _is_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def _base(node: Node) -> Node:
    return node if (source := _source(node)) is None else _base(source)


def _source(node: Node) -> Node | None:
    """What the node is a view of, or gives back. A node whose value is several views has one too."""
    if node.op not in ("call_function", "call_method") or not node.args or not isinstance(node.args[0], Node):
        return None
    source, *others = node.all_input_nodes
    view, viewed = _first(_example(node)), _first(_example(source))
    if _torch.DTensor is None or not (isinstance(view, _torch.DTensor) and isinstance(viewed, _torch.DTensor)):
        return None
    if _is_write(node):
        return source
    is_view = view is viewed or (_torch.is_view(view) and _torch.root_of(view) is _torch.root_of(viewed))
    # Otherwise it was taken in another grad mode, or by an autograd function, and would differ if taken later.
    is_plain = view.requires_grad == viewed.requires_grad and (view is viewed or view.grad_fn or not view.requires_grad)
    is_call = not isinstance(node.target, _torch.HigherOrderOperator) and not any(map(_is_dtensor, others))
    return source if is_view and is_plain and is_call else None


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and value else value


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _is_write(node: Node) -> bool:
    """Of a call that is not `getitem`: it returns its first argument, which it has either written to or left alone."""
    return node.target is not operator.getitem and _example(node) is _example(node.args[0])  # type: ignore[arg-type]


def _reshapes_in_place(node: Node) -> bool:
    """After that, the same calls would give other views."""
    if node.op not in ("call_function", "call_method") or not (name := _name(node)).endswith("_"):
        return False
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.inplace_view in getattr(packet, one).tags for one in packet.overloads())
