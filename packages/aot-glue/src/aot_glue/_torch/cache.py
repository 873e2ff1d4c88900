"""Dynamo's cache of guards and bytecode."""

import functools
import importlib
import sys
import types
import weakref
from typing import Any

import torch
from torch._C._dynamo import eval_frame as native_frames
from torch._dynamo import convert_frame, eval_frame

from .base import VERSION, like

compile_lock: Any = convert_frame.compile_lock
HAS_REGIONS = VERSION >= (2, 13)  # `isolate_recompiles`
GRAPH_PREFIX, RESUME_PREFIX = "__compiled_fn", "__resume_at"
BREAKPOINT_MARKER = (
    importlib.import_module("torch._dynamo.bytecode_debugger").BREAKPOINT_MARKER if VERSION >= (2, 12) else object()
)
# Dynamo's bytecode opens and closes a profiler range through this module, up to 2.13 even when no one is
# profiling. Profiled calls never take the direct way, so it gets a stand-in where those do nothing.
DYNAMO_UTILS_GLOBAL = "__import_torch_dot__dynamo_dot_utils"


def unprofiled_dynamo_utils(names: tuple[str, ...]) -> types.ModuleType:
    """The stand-in for bytecode that mentions these names."""
    idle = {"record_pregraph_bytecode_enter": tuple, "record_pregraph_bytecode_exit": callable}
    stand_in = like(torch._dynamo.utils, **idle)
    if not any(name not in idle and hasattr(torch._dynamo.utils, name) for name in names):
        del stand_in.__getattr__  # it slows down the reading of every attribute
    return stand_in


class CacheEntry:
    """One of Dynamo's compiled forms of a code object. Unlike torch's record, it is safe to keep."""

    def __init__(self, native: Any) -> None:
        self.guards, self.code, self.compiler = native.guard_manager, native.code, native.backend
        self.region: int = native.isolate_recompiles_id if HAS_REGIONS else 0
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
