"""The layers that AOTAutograd and Inductor put around a graph."""

import types
from collections.abc import Sequence
from typing import Any

from torch._dynamo.eval_frame import innermost_fn
from torch._functorch import aot_autograd, config
from torch._functorch._aot_autograd import functional_utils, runtime_wrappers, schemas
from torch._inductor.output_code import CompiledFxGraph

from .._torch_places import INDUCTOR_CODE, SUBCLASSES
from . import subclasses
from .base import VERSION, closure_of, is_from

aot_config: Any = config
OutputType, PlainTensorMeta = schemas.OutputType, schemas.PlainTensorMeta
gen_alias_from_base = functional_utils.gen_alias_from_base
mark_dynamic: Any = getattr(
    runtime_wrappers, "mark_dynamo_propagated_dynamic_indices" if VERSION >= (2, 13) else "maybe_mark_dynamic_helper"
)
RUNTIME_WRAPPER_FACTORY = (runtime_wrappers, "_create_runtime_wrapper")
FAKE_INPUT_FACTORY = (aot_autograd, "process_inputs")


def runtime_wrapper_of(compiled: Any) -> tuple[Any, Sequence[Any]]:
    """What AOTAutograd's outermost function calls, or None, and the static tensors that go before its arguments."""
    outermost = innermost_fn(compiled)
    if not isinstance(outermost, types.FunctionType) or outermost.__code__.co_argcount:
        return None, []
    held = closure_of(outermost)
    if "params_buffers_flat" not in held:
        return None, []
    called = held.get("runtime_fn", held.get("compiled_fn"))  # renamed after 2.13
    return _unboxed(called), held["params_buffers_flat"]


def _unboxed(compiled: Any) -> Any:
    """Without the layers that only pass a call on."""
    while True:
        if isinstance(compiled, runtime_wrappers.SerializableCompiledFunction):  # added when the cache is in use
            compiled = compiled.compiled_fn
        elif _is_idle(compiled):
            compiled = closure_of(compiled)["compiled_fn"]
        else:
            return compiled


def _is_idle(layer: Any) -> bool:
    """Before 2.13, a graph gets the layers for effect tokens and for functional RNG even if it has neither."""
    if _is_layer(layer, "inner_fn", "num_tokens"):
        return not closure_of(layer)["num_tokens"]
    if _is_layer(layer, "wrapper", "runtime_metadata"):
        return not closure_of(layer)["runtime_metadata"].is_rng_op_functionalized
    return False


def _is_layer(layer: Any, name: str, variable: str) -> bool:
    return VERSION < (2, 13) and is_from(runtime_wrappers, name, layer) and variable in layer.__code__.co_freevars


def generated_forward(forward: Any, notes: list[str]) -> Any:
    """A graph, or if it has tensor subclasses, a generated function named `inner_fn` around it.

    None if that function may not be read.
    """
    forward = _unboxed(forward)
    is_around_subclasses = isinstance(forward, types.FunctionType) and forward.__code__.co_name == "inner_fn"
    if is_around_subclasses and not SUBCLASSES.is_on(notes):
        return None
    if not _is_layer(forward, "inner_fn", "subclass_metas"):
        return forward
    held = closure_of(forward)
    inputs, saves = held["runtime_metadata"].subclass_inp_meta, held["self"].num_fw_outs_saved_for_bw is not None
    return subclasses.around(held["compiled_fn"], inputs, held["subclass_metas"], saves)


def bare_graph(compiled: Any, notes: list[str]) -> Any:
    """Inductor's generated function, without the bookkeeping that only a first or profiled call needs."""
    inner = _unboxed(innermost_fn(compiled))
    may_be_bare = type(inner) is CompiledFxGraph and not getattr(inner, "_always_enter_call_range", False)
    if may_be_bare and INDUCTOR_CODE.is_on(notes):
        return inner.current_callable  # with CUDA graphs, this is what records and replays them
    return _unboxed(compiled)


def takes_a_list(compiled: Any) -> bool:
    """Whether it takes its arguments as one list, which it may empty."""
    return bool(getattr(compiled, "_boxed_call", False))
