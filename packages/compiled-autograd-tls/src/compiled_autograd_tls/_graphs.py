"""What torch's cache holds in place of a compiled graph: the traced one, and a compiled form for each compiler."""

import collections
import copy
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch

from . import _thread, _torch
from ._compilers import compiler_key

_COMPILERS_KEPT = 16


class TracedGraph:
    def __init__(self, module: torch.fx.GraphModule, wrapper: Callable[..., Any], result_count: int) -> None:
        self.result_count = result_count
        # torch can call C++ hooks only while the engine call that collected them is still running.
        self.must_run_in_engine_call = _torch.calls_native_hooks(module)
        self._module, self._wrapper = module, wrapper
        self._compiled: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, compiler: _thread.Compiler, arguments: tuple[Any, ...]) -> Any:
        compiled = self._compile(compiler)
        with _thread.Change(in_compiled_autograd_region=True):
            return self._wrapper(compiled, *arguments)

    def _compile(self, compiler: _thread.Compiler) -> Any:
        if _torch.is_made_for_each_call(compiler):
            # Dynamo's own cache finds the earlier result, as long as it is shown the same module.
            return compiler(self._compile(_unchanged))
        key = compiler_key(compiler)
        with self._lock:
            if key in self._compiled:
                self._compiled.move_to_end(key)
                return self._compiled[key]
        compiled = compiler(self._copy())  # outside the lock: a compiler may take minutes, or wait for a peer
        with self._lock:
            compiled = self._compiled.setdefault(key, compiled)
            if len(self._compiled) > _COMPILERS_KEPT:
                self._compiled.popitem(last=False)
        return compiled

    def _copy(self) -> torch.fx.GraphModule:
        """Compilers may edit the graph that they are given."""
        module = torch.fx.GraphModule(self._module, copy.deepcopy(self._module.graph), type(self._module).__name__)
        module.meta.update(self._module.meta)
        return module


def _unchanged(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    return module
