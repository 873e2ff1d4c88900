"""Every private name of torch's that the package uses."""

import contextlib
import contextvars
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo
from torch._dynamo import convert_frame, eval_frame, guards, source, symbolic_convert
from torch.autograd.graph import Node

TESTED_TORCH = ("2.13", "2.14", "2.15", "2.16")

compiled_autograd: Any = torch._dynamo.compiled_autograd
native: Any = torch._C._dynamo.compiled_autograd
config: Any = torch._dynamo.config
Variable: Any = torch.autograd.Variable
Engine: Any = torch._C._ImperativeEngine
compile_lock: Any = convert_frame.compile_lock

run_engine: Any = Engine().run_backward
queue_callback: Any = Engine().queue_callback
set_engine_hook: Any = native.set_autograd_compiler
clear_graph_cache: Any = native.clear_cache
bindings: Any = torch._C
graph_task_id: Any = bindings._current_graph_task_id
current_node: Any = bindings._current_autograd_node
will_execute_node: Any = bindings._will_engine_execute_node
execution_order: Any = bindings._current_graph_task_execution_order
no_torch_function: Any = bindings.DisableTorchFunction
grad_fn: Any = bindings.TensorBase.grad_fn.__get__
tensor_hooks: Any = bindings.TensorBase._backward_hooks.__get__
set_tensor_hooks: Any = bindings.TensorBase._backward_hooks.__set__
# Makes a copy of a tensor whose node passes no gradient on.
without_gradient: Any = torch._C._functions.UndefinedGrad()  # type: ignore[attr-defined]


def is_node(value: object) -> bool:
    """The nodes of C++ extensions are not instances of `Node`."""
    return hasattr(value, "_register_hook_dict")


def add_hooks_of(tensor: torch.Tensor, node: Any) -> None:
    """Have `node` call the hooks of `tensor` too, after the tensor hooks that it already has."""
    node._register_hook_dict(tensor)


def output_count(node: Any) -> int:
    """How many differentiable results the forward op had."""
    return len(node._input_metadata)


def sequence_number(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def node_of(tensor: torch.Tensor) -> Node:
    with no_torch_function(), torch.inference_mode(False):
        return torch.autograd.graph._get_grad_fn_or_grad_acc(tensor)


def leaf_of(node: Node) -> torch.Tensor | None:
    return node.variable if isinstance(node, bindings._functions.AccumulateGrad) else None


def nodes_are_observed() -> bool:
    """Whether the nodes of a backward show: in anomaly mode, a profile, or the order of execution."""
    return (
        torch.is_anomaly_enabled()
        or bindings._autograd._profiler_enabled()
        or not bindings._is_multithreading_enabled()
    )


def is_well_formed(tensors: Any, grad_tensors: Any, inputs: Any) -> bool:
    """If not, the engine raises, and must describe the caller's arguments rather than ours."""
    return (
        isinstance(tensors, tuple)
        and isinstance(grad_tensors, tuple)
        and len(tensors) == len(grad_tensors)
        and type(inputs) is tuple
    )


def call_context() -> Any:
    """The `Context` that torch.autograd makes for each backward, on whichever thread runs its nodes, or None."""
    return bindings._get_obj_in_tls("context") if bindings._is_key_in_tls("context") else None


@contextlib.contextmanager
def new_call_context() -> Iterator[None]:
    """For a backward that was started on the engine itself, and so has no context of its own."""
    inherited = call_context()
    bindings._stash_obj_in_tls("context", contextvars.copy_context() if inherited is None else inherited.copy())
    try:
        yield
    finally:
        if inherited is None:
            bindings._remove_obj_from_tls("context")
        else:
            bindings._stash_obj_in_tls("context", inherited)


def stance_forces_eager() -> bool:
    return eval_frame._stance.stance == "force_eager"


def is_made_for_each_call(compiler: Any) -> bool:
    """Whether this is what `config.compiled_autograd` passes as the compiler."""
    return isinstance(compiler, eval_frame.OptimizeContext)


def prepare_for_compiling() -> None:
    if torch.cuda.is_available():
        # It sets up thread-local state when imported, which must not first happen inside a backward.
        from torch._inductor import cudagraph_trees  # noqa: F401
    if compiled_autograd.snapshot_verbose_logging_enabled():
        native.set_verbose_logger(compiled_autograd.verbose_log)


def forget_logging_state() -> None:
    native.set_verbose_logger(None)
    compiled_autograd.COMPILE_COUNTER = itertools.count()


def calls_native_hooks(graph: torch.fx.GraphModule) -> bool:
    return any(node.target is native.call_cpp_tensor_pre_hooks for node in graph.graph.nodes)


def guard_on_flag(name: str) -> None:
    """If Dynamo is tracing on this thread, make its result depend on the module attribute `name`."""
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    if tracer is not None:
        flag = source.AttrSource(tracer.import_source(compiled_autograd.__name__), name)
        guards.install_guard(flag.make_guard(guards.GuardBuilder.CONSTANT_MATCH))


def never_compile(code: types.CodeType) -> None:
    eval_frame.skip_code(code)
