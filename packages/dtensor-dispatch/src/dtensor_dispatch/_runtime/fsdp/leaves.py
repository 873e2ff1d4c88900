"""Putting each leaf in front of torch's function, and choosing between the two for each call."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch.compiler import is_dynamo_compiling
from torch.library import Library

from ... import _torch
from ..._torch import fsdp, fsdp_parameters
from . import contexts, contracts, inputs, tensors

if TYPE_CHECKING:
    from ...native._native import Leaf, Loop

# Each with whether it leaves out an op or a range, which a profiler or a dispatch mode would have seen.
LEAVES: dict[str, tuple[Callable[..., Any], bool]] = {
    "ranges": (contexts.no_range, True),
    "disabling Dynamo": (contexts.disabling_dynamo, False),
    "finding a hook": (contexts.unwrapped, False),
    "a state's type checks": (contexts.no_type_checks, False),
    "a group's type checks": (contexts.no_type_checks, False),
    "casting inputs": (inputs.cast, True),
    "hooking inputs": (inputs.hook, True),
    "listing shards": (fsdp_parameters.list_shards, False),
    "copying shards in": (tensors.copy_shards_in, True),
    "copying parameters out": (fsdp_parameters.copy_out, True),
    "unsharding": (fsdp_parameters.unshard, False),
    "resharding": (fsdp_parameters.reshard, False),
    "copying gradients in": (tensors.copy_gradients_in, True),
    "wrapping": (tensors.wrap, False),
}

installed: "dict[str, Leaf]" = {}  # by the last `enable()`


def patches(loop: "Loop") -> Iterator[_torch.Patch]:
    yield Library, "impl", _noticing_kernels(Library.impl)
    for earlier in installed.values():  # someone may still hold it
        earlier.stands_aside = True
    installed.clear()
    for name, (ours, leaves_out_ops) in LEAVES.items():
        if contracts.holds(name):
            contract = fsdp.CONTRACTS[name]
            owner, attribute = contract.place
            stock = vars(owner)[attribute]
            is_patch = contracts.later_patches(contract)
            installed[name] = loop.leaf(ours, stock, list(contract.behind), is_patch, leaves_out_ops)
            leaf = _in_front_of(stock, installed[name])
            yield owner, attribute, _OpEntry(stock, leaf) if isinstance(stock, types.BuiltinFunctionType) else leaf
    if "hooking inputs" in installed:  # torch would work this out for each call
        yield fsdp.PostBackward.forward, "__signature__", inspect.signature(fsdp.PostBackward.forward)


def _noticing_kernels(register: Callable[..., Any]) -> Callable[..., Any]:
    """Removable once the dispatcher has a quick way to tell that an op's kernels have changed."""

    @functools.wraps(register)
    def impl(self: Library, *args: Any, **kwargs: Any) -> Any:
        if self.ns == "fsdp":
            for name, leaf in installed.items():
                leaf.stands_aside |= fsdp.CONTRACTS[name].op is not None
        return register(self, *args, **kwargs)

    return impl


def _in_front_of(stock: Callable[..., Any], native: "Leaf") -> Callable[..., Any]:
    """A Python function, which binds as a method, and which Dynamo can read."""
    call = native.call

    @functools.wraps(stock, updated=())
    def leaf(*args: Any, **kwargs: Any) -> Any:
        return stock(*args, **kwargs) if is_dynamo_compiling() else call(args, kwargs)

    # Dynamo passes over torch's frames here, and would otherwise compile ours.
    fsdp.skip_code(leaf.__code__)  # type: ignore[attr-defined]
    fsdp.skip_code(_OpEntry.__call__.__code__)
    return leaf


class _OpEntry:
    """What a packet in `torch.ops` calls. The packet hashes as this does, and is a key in torch's tables."""

    def __init__(self, stock: Callable[..., Any], leaf: Callable[..., Any]) -> None:
        self._stock, self._leaf = stock, leaf
        self.__module__ = stock.__module__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._leaf(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self._stock)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)
