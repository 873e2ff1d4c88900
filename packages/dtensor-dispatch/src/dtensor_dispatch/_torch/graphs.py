"""The private names with which we reach compiled graphs, and the tracing of new ones."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame
from torch._guards import detect_fake_mode
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

__all__ = ["detect_fake_mode", "has_free_symbols"]


def compiled_graphs() -> Iterator[tuple[Any, torch.fx.GraphModule]]:
    """Dynamo's graph for all that AOTAutograd has compiled, each with the guards under which it runs."""
    for code in filter(None, [seen() for seen in convert_frame.input_codes.seen]):
        for entry in eval_frame._debug_get_cache_entry_list(code):
            scope: Any = getattr(entry.guard_manager, "global_scope", None)  # None once it is invalidated
            for name in entry.code.co_names if scope else ():
                compiled = scope["G"].get(name) if name.startswith("__compiled_fn") else None
                # AOTAutograd gives its result some methods of the graph, which is all that still leads to it.
                graph = getattr(getattr(compiled, "zero_grad", None), "__self__", None)
                if isinstance(graph, torch.fx.GraphModule):
                    yield entry.guard_manager, graph


def add_guard(guard_manager: Any, holds: Callable[[Any], bool], meaning: str) -> None:
    guard_manager.root.add_lambda_guard(holds, [meaning], None)


def is_counting_for_a_graph(frame: Any) -> bool:
    """Whether the `increment_version` that called this frame was called by AOTAutograd's wrapper, or by aot-glue's."""
    code = getattr(frame.f_back.f_back, "f_code", None)
    names = f"{code.co_filename} {code.co_name}" if code else ""
    return "runtime_wrapper" in names or names.startswith("<aot-glue ")


def example_of(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def real_object(example: Any) -> Any:
    """Dynamo wraps a mesh that is an input."""
    return getattr(example, "real_obj", example)


def fresh_like(tensor: torch.Tensor) -> Any:
    """A fake tensor or a subclass around some, with no history and memory of its own."""
    if not is_traceable_wrapper_subclass(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    names, context = tensor.__tensor_flatten__()
    parts = {name: real_object(getattr(tensor, name)) for name in names}
    parts |= {name: fresh_like(part) for name, part in parts.items() if isinstance(part, torch.Tensor)}
    return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride()).detach()


def tangent_for(output: torch.Tensor) -> Any:
    """In the layout that AOTAutograd traces a backward for."""
    tangent = fresh_like(output)
    return tangent.__coerce_tangent_metadata__() if hasattr(tangent, "__coerce_tangent_metadata__") else tangent


def with_history(leaf: torch.Tensor) -> torch.Tensor:
    """The same fake tensor as the result of an op, so that a graph may write to it."""
    return _History.apply(leaf)  # type: ignore[no-any-return, no-untyped-call]


class _History(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.detach()  # unlike a clone, this keeps the strides and the offset

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads
