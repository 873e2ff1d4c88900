"""What the engine would say about the graph task of a compiled backward.

The task that walked the user's graph has ended by the time that hooks run, and the carrier's
knows nothing of that graph. These functions stand in for torch's, and answer for a carrier from
the user's roots and inputs. For any other task they pass the question on.
"""

import collections
import functools
import heapq
import threading
from typing import Any

from torch.autograd.graph import GradientEdge, Node

from . import _torch


class _Carried(threading.local):
    tasks: tuple["Task", ...] = ()  # the innermost is last


carried = _Carried()


class Task:
    """The graph is walked only if a hook asks about it."""

    def __init__(self, roots: tuple[Any, ...], inputs: tuple[Any, ...], accumulate_grad: bool) -> None:
        self.id: int | None = None  # the carrier's
        self.has_inputs = bool(inputs)
        self._roots, self._inputs, self._accumulate_grad = roots, inputs, accumulate_grad

    def will_execute(self, node: Node) -> bool:
        if node not in self._executed:
            return False
        if not self._accumulate_grad and node in self._input_nodes and not _children(node):
            raise RuntimeError(
                "A leaf node was passed to _will_engine_execute_node during autograd.grad() for that leaf, "
                "which torch does not support."
            )
        return True

    def execution_order(self) -> list[Node]:
        awaited = collections.Counter(self._root_nodes)
        awaited.update({node: len(parents) for node, parents in self._parents.items()})
        ready: list[_LatestFirst] = []
        for root in self._root_nodes:
            heapq.heappush(ready, _LatestFirst(root))
        order = []
        while ready:
            order.append(heapq.heappop(ready).node)
            for child in _children(order[-1]):
                awaited[child] -= 1
                if awaited[child] == 0 and child in self._executed:
                    heapq.heappush(ready, _LatestFirst(child))
        return order

    @functools.cached_property
    def _root_nodes(self) -> list[Node]:
        return [root.node if isinstance(root, GradientEdge) else _torch.node_of(root) for root in self._roots]

    @functools.cached_property
    def _input_nodes(self) -> set[Node]:
        """Leaves are looked up in the graph, since some, such as sparse ones, cannot be asked for their node."""
        with _torch.no_torch_function():
            nodes = {one.node if isinstance(one, GradientEdge) else _torch.grad_fn(one) for one in self._inputs}
        leaves = {id(one) for one in self._inputs}
        return {node for node in self._parents if node in nodes or id(_torch.leaf_of(node)) in leaves}

    @functools.cached_property
    def _parents(self) -> dict[Node, list[Node]]:
        """Every node that the roots lead to, with one parent for each edge to it."""
        parents: dict[Node, list[Node]] = {root: [] for root in self._root_nodes}
        pending = list(parents)
        while pending:
            node = pending.pop()
            for child in _children(node):
                if child not in parents:
                    pending.append(child)
                parents.setdefault(child, []).append(node)
        return parents

    @functools.cached_property
    def _executed(self) -> set[Node]:
        """With inputs, only the nodes that lead to one of them."""
        if not self.has_inputs:
            return set(self._parents)
        executed: set[Node] = set()
        pending = list(self._input_nodes)
        while pending:
            if (node := pending.pop()) not in executed:
                executed.add(node)
                pending += self._parents[node]
        return executed


class _LatestFirst:
    """Leaves have equal numbers. With nothing to break the tie, they leave the heap as they leave the engine's."""

    def __init__(self, node: Node) -> None:
        self.node, self.number = node, _torch.sequence_number(node)

    def __lt__(self, other: "_LatestFirst") -> bool:
        return self.number > other.number


def will_engine_execute_node(node: Node, /) -> bool:
    task = _current_task()
    answer: bool = _torch.will_execute_node(node)  # also checks the argument
    return answer if task is None else task.will_execute(node)


def execution_order() -> list[Node]:
    task = _current_task()
    order: list[Node] = _torch.execution_order()  # also checks that multithreading is off
    return order if task is None else task.execution_order()


def allows_reentrant_checkpoints() -> bool:
    """A backward with inputs forbids them, also in the backwards that its hooks start."""
    return not any(task.has_inputs for task in carried.tasks)


def _current_task() -> Task | None:
    running, tasks = _torch.graph_task_id(), carried.tasks
    return tasks[-1] if tasks and tasks[-1].id == running else None


def _children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]
