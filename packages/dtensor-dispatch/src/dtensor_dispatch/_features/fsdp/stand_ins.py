"""Putting a stand-in in front of one of torch's functions. `stand_ins.pxi` chooses between the two for each call."""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..._patching.feature import Feature
from ..._patching.patches import Patches
from . import names as fsdp

_FOREIGN_KERNEL = "someone has registered a kernel for its op"

installed: dict[str, Any] = {}  # the native part of each, by the name of its feature
_of_ops: list[Feature] = []


def stand_in(
    name: str,
    ours: Callable[..., Any],
    place: str,
    *mirrors: str,
    skips_ops: bool = False,
    op: str = "",
    only: str = "",
    is_counted: bool = True,
) -> Feature:
    """With `skips_ops`, it leaves out an op or a range that a profiler or a mode would see.

    `op` is the `fsdp::` op whose kernel it stands for, and `only` a release, if the other does not need it. One that
    others call too is not counted as FSDP2's work.
    """

    def install(patches: Patches) -> None:
        if op and not fsdp.has_only_torchs_kernels(op):
            feature.problem = _FOREIGN_KERNEL
        else:
            patches.wrap(place, functools.partial(in_front_of, patches.native))

    def in_front_of(native: Any, stock: Any) -> Any:
        installed[name] = native.StandIn(ours, stock, feature.watch, skips_ops or bool(op), is_counted)
        call = installed[name].call

        def choose(*args: Any, **kwargs: Any) -> Any:
            """A Python function, which binds as a method, and which Dynamo can read."""
            return stock(*args, **kwargs) if is_dynamo_compiling() else call(args, kwargs)

        # Dynamo passes over torch's frames here, and would otherwise compile ours.
        fsdp.skip_code(choose.__code__)
        return _OpEntry(stock, choose) if isinstance(stock, types.BuiltinFunctionType) else choose

    feature = Feature(f"FSDP2: {name}", install, (place,), mirrors, releases=(only,) if only else ("2.13", "2.16"))
    _of_ops.extend([feature] * bool(op))
    return feature


def noticing_kernels(register: Callable[..., Any]) -> Callable[..., Any]:
    """Removable once the dispatcher has a quick way to tell that an op's kernels have changed."""

    def impl(self: Any, *args: Any, **kwargs: Any) -> Any:
        for feature in _of_ops if self.ns == "fsdp" else ():
            if feature.watch is not None:
                feature.watch.is_off, feature.problem = True, _FOREIGN_KERNEL
        return register(self, *args, **kwargs)

    return impl


class _OpEntry:
    """What a packet in `torch.ops` calls. The packet hashes as this does, and is a key in torch's tables."""

    def __init__(self, stock: Callable[..., Any], choose: Callable[..., Any]) -> None:
        self._stock, self._choose = stock, choose
        fsdp.skip_code(self.__call__.__code__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._choose(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self._stock)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)
