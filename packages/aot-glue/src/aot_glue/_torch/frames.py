"""Dynamo's frame evaluation: what it does around a call, and when a call cannot do without it."""

import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame as native_frames
from torch._dynamo import eval_frame
from torch._dynamo.mutation_guard import GenerationTracker
from torch._dynamo.types import FrameAction, FrameExecStrategy

from .base import VERSION, C

profiler: Any = vars(torch.autograd.profiler)  # its PROFILING changes
stances: Any = vars(eval_frame)  # and so does its STANCE
STANCE, PROFILING = "_stance", "_is_profiler_enabled"
SKIP_MARK = "_torchdynamo_disable"  # an attribute of a function that Dynamo was told to skip
set_eval_frame: Any = native_frames.set_eval_frame
_dispatch_mode_count = C._len_torch_dispatch_stack
_debugger = native_frames.get_bytecode_debugger_callback if VERSION >= (2, 12) else None


def never_compile(function: Callable[..., Any]) -> None:
    """Dynamo skips this function's frames, but not those that it calls."""
    native_frames.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))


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
    *(["debugger() is not None"] if _debugger else []),
    *_TRACING,
]
# CUDA graphs tell one step from the next by this count. Where the tracker is a class, `+=` would add to
# Python's cache of class attributes on every call.
_tracker: Any = GenerationTracker
START_STEP = "tracker.generation " + ("= tracked['generation'] + 1" if isinstance(_tracker, type) else "+= 1")
SOURCE_NAMES = {
    "tracker": _tracker,
    "tracked": getattr(_tracker, "__dict__", None),
    "jit_tracing": C._is_tracing,
    "contexts": torch._guards._TLS,
    "fx": vars(_fx),
    "fx_thread": getattr(_fx, "_is_fx_tracing_tls", None),
    "nested_compiles": getattr(eval_frame, "_force_eager_nested_compile", None),
    "frame_callback": native_frames.get_eval_frame_callback,
    "profiler": profiler,
    "guard_hooks": guard_hooks,
    "debugger": _debugger,
    "getrefcount": sys.getrefcount,
}
_is_tracing = eval(f"lambda: {' or '.join(_TRACING)}", dict(SOURCE_NAMES))

_MODES_SKIP_FOR_GOOD = VERSION <= (2, 13)  # later, a dispatch mode makes it skip only that call


def may_give_up() -> bool:
    """Whether a call made now could lead Dynamo to skip its code from then on."""
    return plain_stance() is not None and not _is_tracing() and (_MODES_SKIP_FOR_GOOD or not _dispatch_mode_count())
