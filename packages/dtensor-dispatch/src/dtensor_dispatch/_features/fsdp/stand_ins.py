"""Putting a stand-in in front of one of torch's functions. `stand_ins.pxi` chooses between the two for each call."""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..._patching.feature import Feature
from ..._patching.patches import Patches
from . import names as fsdp

RELEASES = ("2.13", "2.14", "2.15", "2.16")
_FOREIGN_KERNEL = "someone has registered a kernel for its op"

installed: dict[str, Any] = {}  # the native part of each, by the name of its feature
_of_ops: list[Feature] = []


def stand_in(
    name: str,
    ours: Callable[..., Any] | str,
    place: str,
    *mirrors: str,
    skips_ops: bool = False,
    op: str = "",
    releases: tuple[str, ...] = RELEASES,
    is_counted: bool = True,
) -> Feature:
    """`ours` may be the name of a native function. With `skips_ops`, it leaves out what a profiler or a mode would see.

    `op` is the `fsdp::` op whose kernel it stands for. One that others call too is not counted as FSDP2's work.
    """

    def install(patches: Patches) -> None:
        if op and not fsdp.has_only_torchs_kernels(op):
            feature.problem = _FOREIGN_KERNEL
        else:
            patches.wrap(place, functools.partial(in_front_of, patches.native))

    def in_front_of(native: Any, stock: Any) -> Any:
        native.bind_fsdp(fsdp)
        function = getattr(native, ours) if isinstance(ours, str) else ours
        choose = installed[name] = native.StandIn(function, stock, feature.watch, skips_ops or bool(op), is_counted)
        choose.__globals__ = globals()  # by which a fingerprint knows it for ours
        return _traceable(stock, choose) if fsdp.MAY_BE_TRACED else choose

    feature = Feature(f"FSDP2: {name}", install, (place,), mirrors, releases=releases)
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


def _traceable(stock: Callable[..., Any], choose: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return stock(*args, **kwargs) if is_dynamo_compiling() else choose(*args, **kwargs)

    fsdp.skip_code(call.__code__)  # Dynamo passes over torch's frames here, and would otherwise compile ours
    return call
