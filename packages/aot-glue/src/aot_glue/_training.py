"""A lean forward and backward for the autograd function of one graph.

Both are set on torch's own class, so autograd, hooks and compiled autograd see the same
node. Whatever is unusual about a call sends it to the method that they replace.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _dtensors, _torch
from ._torch import (
    EXTERNAL_OBJECTS,
    PROFILING,
    SAVED_UNCHECKED,
    has_thread_object,
    is_view,
    keeps_graph,
    mark_dynamic,
    profiler,
    set_eval_frame,
    thread_object,
    without_autocast,
)
from ._torch_places import SUBCLASSES, TRAINING

_NO_LEAN_BACKWARD = "the lean backward is off, as "


def lean_apply(function: Any, notes: list[str]) -> Any:
    """Make `function`, an autograd function class, lean, or note why not. Return its cheapest `apply`."""
    if not TRAINING.is_on(notes) or (function.maybe_subclass_metadata is not None and not SUBCLASSES.is_on(notes)):
        return function.apply
    parts = _torch.function_parts(function)
    if reason := _why_not_lean(function.metadata, parts):
        notes.append(_NO_LEAN_BACKWARD + reason)
    else:
        function.forward = staticmethod(_forward(function, parts.finalize, notes))
        _torch.replace_backward(function, lambda stock: _backward(stock, function, parts, notes))
    return _torch.native_apply(function)


def _why_not_lean(metadata: Any, parts: _torch.FunctionParts) -> str | None:
    if parts.finalize is None:
        return "torch's autograd function is not built as expected"
    if metadata.num_graphsafe_rng_states:
        return "the graph saves random states for it"
    if parts.settings["backward_state_indices"]:
        return "the graph has hooks for compiled autograd"
    return None


def _forward(function: Any, finalize: Callable[[Any, Any], Any], notes: list[str]) -> Callable[..., Any]:
    stock, save = function.forward, _saver(function.metadata)
    graph = _dtensors.lean_forward(function.compiled_fw, notes)

    def forward(ctx: Any, *args: Any) -> Any:
        if profiler[PROFILING]:
            return stock(ctx, *args)
        results = graph([*args])  # autocast is off already, where it has to be
        save(ctx, results)
        return finalize(ctx, results)

    return forward if _torch.takes_a_list(function.compiled_fw) else stock  # type: ignore[no-any-return]


def _saver(metadata: Any) -> Callable[[Any, Any], None]:
    checked = metadata.tensors_saved_for_backwards_with_vc_check_slice
    unchecked = metadata.tensors_saved_for_backwards_no_vc_check_slice
    symints, objects = metadata.symints_saved_for_backwards_slice, metadata.opaque_objects_saved_for_backwards_slice
    # From 2.14, torch knows which saved tensors are inputs, and leaves those as they are.
    is_input = getattr(metadata, "saved_tensor_is_graph_input", None) or ()
    inputs = {position for position, flag in enumerate(is_input) if flag}
    dynamic = metadata.dynamic_saved_tensors_idxs

    def save(ctx: Any, results: Any) -> None:
        # A saved view would keep its base's autograd node, which may be this one, alive.
        kept = [*results[checked], *results[unchecked]]
        for position, tensor in enumerate(kept):
            if is_view(tensor) and position not in inputs:
                kept[position] = tensor.detach()
        if dynamic:
            for position, dims in dynamic.items():
                mark_dynamic(kept[position], dims)
        count = len(kept) - len(results[unchecked])
        ctx.to_save = tuple(kept[:count])
        setattr(ctx, SAVED_UNCHECKED, kept[count:])
        ctx.symints, ctx.opaque_objects = results[symints], results[objects]

    return save


def _backward(stock: _torch.Backward, function: Any, parts: _torch.FunctionParts, notes: list[str]) -> _torch.Backward:
    metadata, disable_autocast = function.metadata, parts.settings["disable_amp"]
    process = {_torch.PROCESS_TANGENT: _dtensors.lean_tangents(parts.prologue.__globals__.get(_torch.PROCESS_TANGENT))}
    prologue = _dtensors.rebound(parts.prologue, **process, torch=_torch.TORCH_WITH_QUICK_CHECKS)
    epilogue = parts.epilogue
    if (wrap := epilogue.__globals__.get(_torch.WRAP_RESULTS)) is not None:
        epilogue = _dtensors.rebound(epilogue, **{_torch.WRAP_RESULTS: _dtensors.rebound(wrap)})
    unboxed = _NO_LEAN_BACKWARD + "the backend's backward does not take its arguments as a list"
    graph: Any = None

    def backward(ctx: Any, grads: Sequence[Any]) -> Any:
        nonlocal graph
        if (
            graph is None
            or torch.is_grad_enabled()
            or profiler[PROFILING]
            or (metadata.bw_donated_idxs != [] and keeps_graph())
            or ctx.__dict__.get(EXTERNAL_OBJECTS)  # such as streams, which torch puts back for the graph
        ):
            results = stock(ctx, grads)  # which compiles the backward, the first time
            if graph is None and _torch.takes_a_list(function.compiled_bw):
                callback = set_eval_frame(None)
                try:
                    graph = _torch.bare_graph(function.compiled_bw, notes)
                finally:
                    set_eval_frame(callback)
            elif graph is None and function.compiled_bw is not None and unboxed not in notes:
                notes.append(unboxed)
            return results
        callback = set_eval_frame(None)
        try:
            args = prologue(
                (*ctx.saved_tensors, *getattr(ctx, SAVED_UNCHECKED)), ctx.symints, ctx.opaque_objects, grads
            )
            ctx.maybe_clear_saved_tensors()
            # The caller's context variables, which a device's thread would not have.
            context = thread_object("context") if has_thread_object("context") else None
            if disable_autocast:
                with without_autocast():
                    return epilogue(graph(args) if context is None else context.copy().run(graph, args))
            return epilogue(graph(args) if context is None else context.copy().run(graph, args))
        finally:
            set_eval_frame(callback)

    _torch.never_compile(backward)
    return backward
