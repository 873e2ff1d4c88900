"""Every private name of torch's that the package uses, and what differs between its versions.

The public fields of objects reached through these, such as AOTAutograd's metadata, are read where they are used.
"""

import functools
import importlib
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch._dynamo  # first: importing runtime_wrappers without it is circular
from torch._C._dynamo import eval_frame as native_frames
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.backends import registry
from torch._dynamo.bytecode_debugger import BREAKPOINT_MARKER
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
from torch._dynamo.mutation_guard import GenerationTracker
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.functional_utils import gen_alias_from_base
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta
from torch._guards import CompileContext
from torch._inductor.output_code import CompiledFxGraph

__all__ = [
    "BREAKPOINT_MARKER",
    "OptimizedModule",
    "OutputType",
    "PlainTensorMeta",
    "aot_config",
    "gen_alias_from_base",
    "innermost_fn",
]

_C: Any = torch._C
DTensor: Any = importlib.import_module("torch.distributed.tensor").DTensor if torch.distributed.is_available() else None

new_dtensor: Any = getattr(torch.Tensor, "_dtensor__new__", None)
profiler: Any = vars(torch.autograd.profiler)  # its PROFILING changes
stances: Any = vars(eval_frame)  # and so does its STANCE
compile_lock: Any = convert_frame.compile_lock
set_eval_frame: Any = native_frames.set_eval_frame
dispatch_mode_count = _C._len_torch_dispatch_stack
set_grad_enabled = _C._set_grad_enabled
increment_version = _C._increment_version
view_replay_enabled, set_view_replay = _C._is_view_replay_enabled, _C._set_view_replay_enabled
transforms_active = _C._are_functorch_transforms_active
without_autocast = _C._DisableAutocast
keeps_graph = _C._autograd._get_current_graph_task_keep_graph
has_thread_object, thread_object = _C._is_key_in_tls, _C._get_obj_in_tls
replay_views = _C._functionalization.apply_view_meta_sequence
mark_dynamic = runtime_wrappers.mark_dynamo_propagated_dynamic_indices
has_global_hooks: Any = torch.nn.modules.module._has_any_global_hook
InductorCompiler: Any = torch._TorchCompileInductorWrapper
NamedCompiler: Any = torch._TorchCompileWrapper  # around any other backend

RUNTIME_WRAPPER_FACTORY = (runtime_wrappers, "_create_runtime_wrapper")
GRAPH_PREFIX, RESUME_PREFIX = "__compiled_fn", "__resume_at"
STANCE, PROFILING = "_stance", "_is_profiler_enabled"
# Of a DTensor and its spec.
LOCAL_TENSOR, SPEC_HASH = "_local_tensor", "_hash"
spec_of, local_tensor_of = operator.attrgetter("_spec"), operator.attrgetter(LOCAL_TENSOR)
is_view: Any = torch.Tensor._is_view
# Of the context of AOTAutograd's autograd function.
SAVED_UNCHECKED, EXTERNAL_OBJECTS = "_tensors_no_vc_check", "_external_objects"
# Globals of the functions that AOTAutograd generates.
SUBCLASS_TYPE_PREFIX, PROCESS_TANGENT, WRAP_RESULTS = "_subclass_type", "_process_tangent_", "_wrap_"
SKIP_MARK = "_torchdynamo_disable"  # an attribute of a function that Dynamo was told to skip


def _like(module: types.ModuleType, **replacements: Any) -> types.ModuleType:
    stand_in = types.ModuleType(module.__name__)
    vars(stand_in).update(replacements, __getattr__=functools.partial(getattr, module))
    return stand_in


# torch._check runs an import each time, even for a condition that holds.
TORCH_WITH_QUICK_CHECKS = _like(
    torch,
    _C=_C,
    _check=lambda holds, message: holds is True or torch._check(holds, message),
    are_deterministic_algorithms_enabled=_C._get_deterministic_algorithms,
)
# Dynamo's bytecode opens and closes a profiler range through this module, on 2.13 even when no one is
# profiling. Profiled calls never take the direct way, so it gets a stand-in where those do nothing.
DYNAMO_UTILS_GLOBAL = "__import_torch_dot__dynamo_dot_utils"


def unprofiled_dynamo_utils(names: tuple[str, ...]) -> types.ModuleType:
    """The stand-in for bytecode that mentions these names."""
    idle = {"record_pregraph_bytecode_enter": tuple, "record_pregraph_bytecode_exit": callable}
    stand_in = _like(torch._dynamo.utils, **idle)
    if not any(name not in idle and hasattr(torch._dynamo.utils, name) for name in names):
        del stand_in.__getattr__  # it slows down the reading of every attribute
    return stand_in


def inductor_compiler(settings: dict[str, Any]) -> Any:
    """The compiler that `torch.compile` would make of these options."""
    return InductorCompiler(settings.get("mode"), settings.get("options"), None, settings.get("name"))


def context_of(compiled: Any) -> Any:
    """What holds the options of a result of `torch.compile`, or None for anything else."""
    if isinstance(compiled, OptimizedModule):
        return compiled.dynamo_ctx
    if isinstance(compiled, type):  # compiled in place
        compiled = compiled.__call__
    return closure_of(compiled)["self"] if _is_from(eval_frame, "compile_wrapper", compiled) else None


def compiler_of(context: Any) -> Any:
    return eval_frame.innermost_backend(context.callback)


def region_of(context: Any) -> int:
    return context._isolate_recompiles_id  # type: ignore[no-any-return]


def surrounds_calls(context: Any) -> bool:
    """Whether calls run inside a context manager: compiled autograd's, or the backend's."""
    return any(hook.__name__ in ("call_compiled_autograd", "call_backend_ctx") for hook in context.enter_exit_hooks)


def wrapped_by(compiled: Any) -> Any:
    return getattr(compiled, "_torchdynamo_orig_callable", None)


def stand_in_for(stock: Any, function: Callable[..., Any]) -> None:
    """Make Dynamo inline or unwrap `function` as it does `stock`, and skip its frames."""
    functools.update_wrapper(function, stock, updated=())
    vars(function).update(vars(stock), _torchdynamo_wrapper_id=id(function))
    never_compile(function)


def never_compile(function: Callable[..., Any]) -> None:
    """Dynamo skips this function's frames, but not those that it calls."""
    native_frames.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))


def forward_replacer(replace_forward: Callable[[Any, Any], Any]) -> Callable[[OptimizedModule], None]:
    """A function that gives a compiled module `replace_forward(forward, context)`, also when torch makes it anew."""

    class CompiledModule(OptimizedModule):
        def _initialize(self) -> None:
            super()._initialize()
            self.forward = replace_forward(self.forward, self.dynamo_ctx)

        def __reduce__(self) -> Any:
            return OptimizedModule, super().__reduce__()[1]

    def adopt(compiled: OptimizedModule) -> None:
        compiled.__class__ = CompiledModule
        compiled._initialize()

    return adopt


def compiled_forward(module: OptimizedModule) -> Any:
    """A lazy module's is behind a method that first makes its parameters."""
    return vars(module).get("_forward", module.forward)


def _is_from(module: types.ModuleType, name: str, function: Any) -> bool:
    """Whether this is torch's own function, and not a patch that took its name."""
    return (
        isinstance(function, types.FunctionType)
        and function.__globals__ is vars(module)
        and function.__code__.co_name == name
    )


def default_backend() -> Any:
    return getattr(registry, "get_default_backend", lambda: "inductor")()


class CacheEntry:
    """One of Dynamo's compiled forms of a code object. Unlike torch's record, it is safe to keep."""

    def __init__(self, native: Any) -> None:
        self.guards, self.code, self.compiler = native.guard_manager, native.code, native.backend
        self.region: int = native.isolate_recompiles_id
        self.compile_id = native.compile_id

    @property
    def number(self) -> int:
        """Rises with each compilation of the code object."""
        return getattr(self.compile_id, "frame_compile_id", None) or 0


def cache_entries(code: types.CodeType) -> list[CacheEntry]:
    """In the order that Dynamo tries them. Hold `compile_lock`."""
    entries = map(CacheEntry, eval_frame._debug_get_cache_entry_list(code))
    return [entry for entry in entries if entry.code is not None]


def is_precompiled(code: types.CodeType) -> bool:
    """Whether it has entries that were loaded from a package. Dynamo tries those first, for every backend."""
    return bool(native_frames._debug_get_precompile_entries(code))


class _BackReferenceWatch:
    """Up to 2.15, guards point at their cache entry until Dynamo drops it."""

    IS_QUIET = "{watch}.guards.cache_entry is not None"

    def __init__(self, guards: Any, frame_state: object) -> None:
        self.guards = guards

    def rearm(self) -> None:
        pass


class _OwnerWatch:
    """From 2.16 they do not, and asking the cache costs as much as the guards do. So watch two other things.

    When a guarded object dies, the builder of the guards lets go of them. When a code object's cache is
    cleared, it lets go of its frame state, a dict that only compilations of that code refer to.
    Removable once an entry says whether it is still cached.
    """

    IS_QUIET = "{watch}.builder.guard_manager is {watch}.guards and getrefcount({watch}.frame_state) == {watch}.count"

    def __init__(self, guards: Any, frame_state: object) -> None:
        self.guards, self.frame_state, self.count = guards, frame_state, 0
        # The builder is reachable only from its finalizers. Without any, nothing can invalidate the guards.
        finalizers = reversed(list(vars(weakref.finalize)["_registry"].values()))
        methods = (record.func.func for record in finalizers if type(record.func) is functools.partial)
        owners = (method.__self__ for method in methods if type(method) is types.MethodType)
        builders = (owner for owner in owners if type(owner) is torch._dynamo.guards.CheckFunctionManager)
        self.builder: Any = next(
            (builder for builder in builders if getattr(builder, "guard_manager", None) is guards),
            types.SimpleNamespace(guard_manager=guards),
        )

    def rearm(self) -> None:
        self.count = sys.getrefcount(self.frame_state)


# `IS_QUIET` is source that is false once an entry may have left the cache. `rearm` after seeing it still there.
CacheWatch = _BackReferenceWatch if hasattr(native_frames, "_ExtraState") else _OwnerWatch


def plain_stance() -> object:
    """The current stance if it changes nothing, or else None."""
    stance = stances[STANCE]
    return stance if stance == type(stance)() else None


# Yields the hook that runs guard collectives, or None. It can only be read by replacing it. Here C code takes it
# out and puts it back, so no other thread or signal handler runs in between and misses a collective.
_set_guard_hook: Any = native_frames.set_guard_complete_hook
guard_hooks = itertools.filterfalse(_set_guard_hook, map(_set_guard_hook, itertools.repeat(None)))


# The direct entry tests these on every call, so they are source for it to inline, and read `SOURCE_NAMES`.
# Under FX, TorchScript, export or AOTAutograd, torch's entry raises or calls the plain function.
_fx: Any = torch.fx._symbolic_trace
_TRACING = [
    "jit_tracing()",
    # A missing attribute of a thread-local is slow to read with getattr.
    "contexts.__dict__.get('tracing_context') is not None",
    "fx['_is_fx_tracing_flag']" if "_is_fx_tracing_flag" in vars(_fx) else "fx_thread.__dict__.get('flag')",
    *(["nested_compiles.__dict__.get('depth')"] if hasattr(eval_frame, "_force_eager_nested_compile") else []),
]
# With any of these, torch's entry does more than to check the guards and run the bytecode.
NEEDS_FRAME_EVALUATION = [
    "frame_callback() is not None",  # first: inside a compiled region, Dynamo would trace any Python that runs
    f"profiler[{PROFILING!r}]",
    "next(guard_hooks) is not None",
    "debugger() is not None",
    *_TRACING,
]
# CUDA graphs tell one step from the next by this count. Where the tracker is a class, `+=` would add to
# Python's cache of class attributes on every call.
_tracker: Any = GenerationTracker
START_STEP = "tracker.generation " + ("= tracked['generation'] + 1" if isinstance(_tracker, type) else "+= 1")
SOURCE_NAMES = {
    "tracker": _tracker,
    "tracked": getattr(_tracker, "__dict__", None),
    "jit_tracing": _C._is_tracing,
    "contexts": torch._guards._TLS,
    "fx": vars(_fx),
    "fx_thread": getattr(_fx, "_is_fx_tracing_tls", None),
    "nested_compiles": getattr(eval_frame, "_force_eager_nested_compile", None),
    "frame_callback": native_frames.get_eval_frame_callback,
    "profiler": profiler,
    "guard_hooks": guard_hooks,
    "debugger": native_frames.get_bytecode_debugger_callback,
    "getrefcount": sys.getrefcount,
}
_is_tracing = eval(f"lambda: {' or '.join(_TRACING)}", dict(SOURCE_NAMES))

_MODES_SKIP_FOR_GOOD = torch.__version__.startswith("2.13.")  # later, a dispatch mode makes it skip only that call


def may_give_up() -> bool:
    """Whether a call made now could lead Dynamo to skip its code from then on."""
    return plain_stance() is not None and not _is_tracing() and (_MODES_SKIP_FOR_GOOD or not dispatch_mode_count())


def current_trace() -> Any:
    """Dynamo's output for the frame that it is compiling, if there is one."""
    try:
        return InstructionTranslator.current_tx().output
    except AttributeError:
        return None


def compile_id() -> str:
    return str(CompileContext.current_compile_id())


def closure_of(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def runtime_wrapper_of(compiled: Any) -> Any:
    """What AOTAutograd's outermost function calls with its arguments unchanged, or None."""
    outermost = innermost_fn(compiled)
    if not isinstance(outermost, types.FunctionType) or outermost.__code__.co_argcount:
        return None
    held = closure_of(outermost)
    if held.get("params_buffers_flat", True):
        return None
    return unboxed(held.get("runtime_fn", held.get("compiled_fn")))  # renamed after 2.13


def unboxed(compiled: Any) -> Any:
    """Without the layers that only know how to save it, which AOTAutograd adds when its cache is in use."""
    while isinstance(compiled, runtime_wrappers.SerializableCompiledFunction):
        compiled = compiled.compiled_fn
    return compiled


def bare_graph(compiled: Any) -> Any:
    """Inductor's generated function, without the bookkeeping that only a first or profiled call needs."""
    inner = unboxed(innermost_fn(compiled))
    if type(inner) is CompiledFxGraph and not getattr(inner, "_always_enter_call_range", False):
        return inner.current_callable
    return compiled


def takes_a_list(compiled: Any) -> bool:
    """Whether it takes its arguments as one list, which it may empty."""
    return bool(getattr(compiled, "_boxed_call", False))


class BackwardParts(NamedTuple):
    """Of the autograd function that AOTAutograd makes for a graph."""

    node_class: Any
    prologue: Any
    epilogue: Any
    settings: dict[str, Any]


def backward_parts(function: Any) -> BackwardParts:
    settings = closure_of(function._backward_impl)
    return BackwardParts(function._backward_cls, function._bw_prologue_fn, function._bw_epilogue_fn, settings)


def native_apply(function_class: Any) -> Any:
    return vars(_C._FunctionBase)["apply"].__get__(None, function_class)


def has_hooks(module: torch.nn.Module) -> object:
    return (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_global_hooks()
    )


def module_called_by(target: Any) -> Any:
    """The module, if `target` is its `__call__` as torch wrote it. Otherwise None."""
    is_call = isinstance(target, types.MethodType) and _is_from(
        torch.nn.modules.module, "_wrapped_call_impl", target.__func__
    )
    return target.__self__ if is_call else None


def forward_only_check(module: Any) -> Callable[[], bool]:
    """A function that says whether calling `module` is just calling the `forward` that it has now."""
    forward, call = module.forward, module._call_impl
    is_stock = _is_from(torch.nn.modules.module, "_call_impl", getattr(call, "__func__", None))
    if not is_stock or call.__self__ is not module:
        return lambda: False
    # Reading the attributes anew sees a change on the instance, on a class, or of the class.
    return lambda: (
        module._compiled_call_impl is None
        and call == module._call_impl
        and forward == module.forward
        and not has_hooks(module)
    )
