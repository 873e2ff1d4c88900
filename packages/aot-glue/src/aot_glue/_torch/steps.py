"""What an autograd function does after its forward graph, and before and after its backward graph.

torch generates these steps from 2.13. Before, it works them out from the metadata on every call, so we generate
them, in the same form. Removable with support for 2.12.
"""

from typing import Any

import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.schemas import OutputType, TensorAlias

from . import subclasses
from .base import VERSION, C

# Globals of the prologue and of the epilogue, in torch's as in ours.
PROCESS_TANGENT, WRAP_RESULTS = "_process_tangent_", "_wrap_"

_wrappers: Any = runtime_wrappers
_HAS_TANGENT = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)


def finalize(function: Any) -> Any:
    """Not for a graph that changes the shape of an input."""
    metadata = function.metadata
    first, count = metadata.num_mutated_inp_runtime_indices, metadata.num_forward_returns
    unsafe = [first + index for index in metadata.unsafe_view_out_indices]
    aliased = [first + index for index in metadata.aliased_out_indices]
    infos = [*(metadata.input_info[index] for index in metadata.mutated_inp_runtime_indices), *metadata.output_info]
    constant = [position for position, info in enumerate(infos) if not info.requires_grad]

    def finalize(ctx: Any, results: Any) -> tuple[Any, ...]:
        outputs = [*results[:count]]
        for position in unsafe:
            outputs[position] = torch.ops.aten._unsafe_view(outputs[position], outputs[position].shape)
        for position in aliased:
            outputs[position] = TensorAlias(outputs[position])
        if constant:
            ctx.mark_non_differentiable(*[outputs[at] for at in constant if isinstance(outputs[at], torch.Tensor)])
        ctx._materialize_non_diff_grads = False
        return tuple(outputs)

    return finalize


def prologue(function: Any) -> Any:
    """For a backward that records no graph."""
    metadata, subclass_metadata = function.metadata, function.maybe_subclass_metadata

    def stock(saved: Any, symints: Any, objects: Any, grads: Any) -> Any:
        return _wrappers._backward_prologue_functional(saved, symints, objects, metadata, subclass_metadata, *grads)

    positions = _tangent_positions(metadata)
    if _has_hidden_values(metadata) or len(positions) != len(metadata.subclass_tangent_meta):
        return stock
    unusual = ["transform() is not None"]  # torch raises for this, and for the next
    if metadata.deterministic is False:
        unusual.append("is_deterministic()")
    if subclass_metadata is not None and VERSION < (2, 12):  # it unwraps what a saved-tensor hook made a subclass
        unusual.append("not plain.issuperset(map(type, saved))")
    tangents = "".join(
        f", *{PROCESS_TANGENT}(grads[{position}], *expected[{index}])[1]" for index, position in enumerate(positions)
    )
    return _define(
        "prologue(saved, symints, objects, grads):\n"
        f"    if {' or '.join(unusual)}: return stock(saved, symints, objects, grads)\n"
        f"    return [*symints, *saved, *objects{tangents}]",
        stock=stock,
        transform=C._functorch.peek_interpreter_stack,
        is_deterministic=C._get_deterministic_algorithms,
        plain={torch.Tensor, torch.nn.Parameter},
        expected=[
            (meta, *_error_context(metadata, index)) for index, meta in enumerate(metadata.subclass_tangent_meta)
        ],
        **{PROCESS_TANGENT: _wrappers.AOTDispatchAutograd.process_runtime_tangent},
    )


def epilogue(function: Any) -> Any:
    metadata, subclass_metadata = function.metadata, function.maybe_subclass_metadata
    if _has_hidden_values(metadata):
        return lambda results: _wrappers._backward_epilogue_functional(metadata, subclass_metadata, [*results])
    if subclass_metadata is None:
        return lambda results: tuple(results)
    wrap = getattr(function, "_bw_epilogue_wrap_fn", None) or subclasses.wrapping(subclass_metadata.grad_input_metas)
    return _define(f"epilogue(results): return {WRAP_RESULTS}(results)", **{WRAP_RESULTS: wrap})


def _define(definition: str, **names: Any) -> Any:
    exec(compile(f"def {definition}", "<aot-glue backward>", "exec"), names)
    return names.pop(definition.partition("(")[0])


def _has_hidden_values(metadata: Any) -> bool:
    """Whether the backward graph takes and returns effect tokens or the state of the RNG."""
    return bool(metadata.num_backward_tokens or metadata.is_rng_op_functionalized)


def _tangent_positions(metadata: Any) -> list[int]:
    """Which of the gradients that autograd passes the backward graph takes."""
    mutated = [metadata.input_info[index] for index in metadata.mutated_inp_runtime_indices]
    taken = [info.mutates_data and info.requires_grad for info in mutated]
    taken += [
        info.output_type in _HAS_TANGENT
        and issubclass(info.raw_type, torch.Tensor)
        and (info.requires_grad_for_backward if VERSION >= (2, 12) else info.requires_grad)
        for info in metadata.output_info
    ]
    taken += [True] * metadata.num_intermediate_bases
    return [position for position, flag in enumerate(taken) if flag]


def _error_context(metadata: Any, index: int) -> tuple[Any, ...]:
    """What torch's message says about a gradient of the wrong type."""
    if VERSION < (2, 12):
        return ()
    traces = metadata.tangent_source_stack_traces
    return index, metadata.traced_tangents_descs[index], metadata.compile_id_str, traces[index] if traces else None
