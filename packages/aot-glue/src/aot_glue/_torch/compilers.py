"""What `torch.compile` builds: its compiler, its context, and the function or module that it returns."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo.backends import registry
from torch._dynamo.backends.common import AotAutograd
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext

from .base import VERSION, closure_of, is_from
from .cache import HAS_REGIONS
from .frames import never_compile

InductorCompiler: Any = torch._TorchCompileInductorWrapper
NamedCompiler: Any = torch._TorchCompileWrapper  # around any other backend
innermost_fn = eval_frame.innermost_fn


def inductor_compiler(settings: dict[str, Any]) -> Any:
    """The compiler that `torch.compile` would make of these options."""
    name = [settings.get("name")] if VERSION >= (2, 12) else []
    return InductorCompiler(settings.get("mode"), settings.get("options"), None, *name)


def is_known_to_use_aot(compiler: Any) -> bool:
    """Of any other backend, that shows only once it has compiled a graph."""
    if isinstance(compiler, InductorCompiler) or isinstance(compiler.compiler_fn, AotAutograd):
        return True
    return str(compiler.compiler_name).startswith(("aot_eager", "aot_ts", "inductor", "cudagraphs"))


def context_of(compiled: Any) -> Any:
    """What holds the options of a result of `torch.compile`, or None for anything else."""
    if isinstance(compiled, OptimizedModule):
        return compiled.dynamo_ctx
    if isinstance(compiled, type):  # compiled in place
        compiled = compiled.__call__
    return closure_of(compiled).get("self") if is_from(eval_frame, "compile_wrapper", compiled) else None


def compiler_of(context: Any) -> Any:
    return eval_frame.innermost_backend(context.callback)


def region_of(context: Any) -> int:
    return context._isolate_recompiles_id if HAS_REGIONS else 0  # type: ignore[no-any-return]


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


def default_backend() -> Any:
    return getattr(registry, "get_default_backend", lambda: "inductor")()


def current_trace() -> Any:
    """Dynamo's output for the frame that it is compiling, if there is one."""
    try:
        return InstructionTranslator.current_tx().output
    except AttributeError:
        return None


def compile_id() -> str:
    return str(CompileContext.current_compile_id())
