"""Every private name of torch's that the package uses, and what differs between its versions."""

import _thread
import contextlib
import ctypes
import functools
import itertools
import threading
import types
from typing import Any

import torch
import torch._dynamo
from torch._dynamo import convert_frame, eval_frame, guards, source, symbolic_convert
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import Node

from ._patching.fingerprint import installed_release

_RELEASE = installed_release()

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
uses_device_threads: Any = bindings._is_multithreading_enabled
dispatch_mode_count: Any = bindings._len_torch_dispatch_stack
no_torch_function: Any = bindings.DisableTorchFunction
grad_fn: Any = bindings.TensorBase.grad_fn.__get__
is_cpu: Any = bindings.TensorBase.is_cpu.__get__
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


def native_references(tensor: torch.Tensor) -> int:
    """How many references C++ holds, besides that of the Python object."""
    return tensor._use_count() - 1  # type: ignore[no-any-return,attr-defined]


def unobserved_alias(tensor: torch.Tensor) -> torch.Tensor:
    """A new tensor over the same memory. No mode, transform or profiler sees it made."""
    with no_torch_function(), bindings._DisableTorchDispatch():
        return tensor.data


def nodes_are_observed() -> bool:
    """Whether the nodes of a backward show: in anomaly mode, a profile, or the order of execution."""
    return torch.is_anomaly_enabled() or bindings._autograd._profiler_enabled() or not uses_device_threads()


def is_well_formed(tensors: Any, grad_tensors: Any, inputs: Any) -> bool:
    """If not, the engine raises, and must describe the caller's arguments rather than ours."""
    return (
        isinstance(tensors, tuple)
        and isinstance(grad_tensors, tuple)
        and len(tensors) == len(grad_tensors)
        and type(inputs) is tuple
    )


# The stash holds Python objects for each thread. The engine runs every node and callback of a backward with a copy of
# the caller's stash, on whichever thread, and then puts that thread's own back.
CONTEXT = "context"  # from 2.12 on, torch.autograd stashes a new `contextvars.Context` there for each backward
may_be_stashed: Any = bindings._is_key_in_tls
read_stash: Any = bindings._get_obj_in_tls  # raises RuntimeError, slowly, if the key is missing
_add_reference = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


def stashed(key: str) -> Any:
    return read_stash(key) if may_be_stashed(key) else None


def stash(key: str, value: object) -> None:
    """None takes `key` out. Before 2.13 that cannot be done, and None stays in its place."""
    if value is None and _RELEASE not in ("2.11", "2.12"):
        bindings._remove_obj_from_tls(key)
        return
    if _RELEASE == "2.11":  # it releases a reference that it never took
        _add_reference(ctypes.py_object(value))
    bindings._stash_obj_in_tls(key, value)


def thread_config(**values: object) -> contextlib.AbstractContextManager[None]:
    """Set Dynamo's config for this thread. On 2.11 all threads share one, which is left as it is."""
    return contextlib.nullcontext() if _RELEASE == "2.11" else config.patch(**values)


def stance_forces_eager() -> bool:
    return eval_frame._stance.stance == "force_eager"


def is_made_for_each_call(compiler: Any) -> bool:
    """Whether this is what `config.compiled_autograd` passes as the compiler."""
    return isinstance(compiler, eval_frame.OptimizeContext)


def prepare_for_compiling() -> None:
    if torch.cuda.is_available():
        _import_cudagraph_trees()
    elif _RELEASE == "2.11":
        _keep_fake_cuda_alive()
    if compiled_autograd.snapshot_verbose_logging_enabled():
        native.set_verbose_logger(compiled_autograd.verbose_log)


@functools.cache
def _import_cudagraph_trees() -> None:
    """It sets up thread-local state when imported, which must not first happen inside a backward."""
    from torch._inductor import cudagraph_trees  # noqa: F401

    if _RELEASE == "2.11":  # what it stashed would be freed twice when this thread ends
        for key in ("tree_manager_containers", "tree_manager_locks"):
            _add_reference(ctypes.py_object(stashed(key)))


@functools.cache
def _keep_fake_cuda_alive() -> None:
    """With no GPU, the first thread to trace makes a stand-in for CUDA. On 2.11, tracing crashes once that thread ends.

    So one that never ends makes it first. `threading` does not count that thread.
    """
    made = threading.Event()

    def make() -> None:
        bindings._ensureCUDADeviceGuardSet()
        made.set()
        threading.Event().wait()

    if FakeTensorMode().avoid_device_init:
        _thread.start_new_thread(make, ())
        made.wait()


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
