"""Results that are views of DTensors are taken outside the graph, by the calls that the user wrote.

AOTAutograd would make them again with `as_strided`, which DTensor rejects.
"""

import collections
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from . import _torch
from ._torch_places import DTENSOR_VIEWS

# Any other function may do more than take a view, which must happen once, and in its place.
_VIEW_LIBRARIES = ("torch", "einops", "_operator", "builtins")


def take_out(graph_module: GraphModule, notes: list[str]) -> Callable[..., Any] | None:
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
    if not moved or any(map(_reshapes_in_place, graph.nodes)) or not DTENSOR_VIEWS.is_on(notes):
        return None

    after, inputs = Graph(), graph.find_nodes(op="placeholder")
    results, given = after.placeholder("results"), after.placeholder("inputs")
    kept: list[Any] = []
    made: dict[Node, Node] = {}

    def from_graph(value: Any) -> Node:
        if isinstance(value, Node) and isinstance(sizes := _example(value), torch.Size):  # a graph returns no tuples
            with graph.inserting_before(end):
                parts = [graph.call_function(operator.getitem, (value, place)) for place in range(len(sizes))]
            for part, size in zip(parts, sizes, strict=True):
                part.meta["example_value"] = size
            return after.call_function(tuple, ([from_graph(part) for part in parts],))
        kept.append(value)
        return after.call_function(operator.getitem, (results, len(kept) - 1))

    def remake(node: Node) -> Node:
        if node not in made:
            source = _source(node)
            if node.op == "placeholder":
                made[node] = after.call_function(operator.getitem, (given, inputs.index(node)))
            elif source is None:
                made[node] = from_graph(node)
            elif _is_write(node):
                made[node] = remake(source)
            else:
                made[node] = after.call_function(_in_its_grad_mode(node), *map_arg((node.args, node.kwargs), remake))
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
    if not _is_dtensor(source):  # one of several results is a view only if the call that gave them takes views
        is_piece = node.target is operator.getitem and _source(source) is not None
        return source if is_piece and _can_wait(node, source) else None
    if _is_write(node):
        return source
    is_view = _torch.is_view(view) and _torch.root_of(view) is _torch.root_of(viewed)
    is_plain = is_view and view.requires_grad == viewed.requires_grad
    is_detached = _name(node) == "detach" and not view.requires_grad and _is_input(_base(source))
    library = "torch" if node.op == "call_method" else str(getattr(node.target, "__module__", "")).partition(".")[0]
    is_call = library in _VIEW_LIBRARIES and not isinstance(node.target, _torch.HigherOrderOperator)
    takes_sizes = all(isinstance(_example(other), int | torch.SymInt | torch.Size) for other in others)
    return source if (is_plain or is_detached) and is_call and takes_sizes and _can_wait(node, source) else None


def _can_wait(node: Node, source: Node) -> bool:
    """Whether the view is the same if it is taken after the graph."""
    if any(_name(user) in ("register_hook", "retain_grad") for user in node.users):
        return False
    view, viewed = _first(_example(node)), _first(_example(source))
    try:
        view.grad_fn  # noqa: B018
    except RuntimeError:  # autograd does not allow a write that the graph makes
        return False
    # A view that had to redistribute is a copy, which a write to either side does not reach.
    is_copy = _is_dtensor(source) and not _torch.shares_memory(view, viewed)
    return not (is_copy and (_torch.was_written(view) or _torch.was_written(viewed)))


def _in_its_grad_mode(node: Node) -> Callable[..., Any]:
    """The node's function. The graph may end in another grad mode than the view was taken in."""
    function: Any = getattr(_torch.DTensor, node.target) if isinstance(node.target, str) else node.target
    view = _first(_example(node))
    is_tracked, had_grad = view.requires_grad, view.grad_fn is not None

    def take_view(*args: Any, **kwargs: Any) -> Any:
        if not is_tracked or torch.is_grad_enabled() == had_grad:
            return function(*args, **kwargs)
        with torch.set_grad_enabled(had_grad):
            return function(*args, **kwargs)

    return take_view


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
