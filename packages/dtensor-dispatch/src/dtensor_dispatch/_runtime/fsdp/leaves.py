"""Putting each leaf in front of torch's function, and choosing between the two for each call."""

import collections
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.library import Library

from ... import _torch
from ..._torch import fsdp, fsdp_parameters
from ..._torch.fsdp import is_observed, is_traced
from . import contexts, contracts, inputs, tensors

# Each with the question that sends a call to torch. Those that leave out an op or a range ask the wider one.
LEAVES: dict[str, tuple[Callable[..., Any], Callable[[], bool]]] = {
    "ranges": (contexts.no_range, is_observed),
    "disabling Dynamo": (contexts.disabling_dynamo, is_traced),
    "a state's type checks": (contexts.no_type_checks, is_traced),
    "a group's type checks": (contexts.no_type_checks, is_traced),
    "casting inputs": (inputs.cast, is_observed),
    "hooking inputs": (inputs.hook, is_observed),
    "listing shards": (fsdp_parameters.list_shards, is_traced),
    "copying shards in": (tensors.copy_shards_in, is_observed),
    "copying parameters out": (fsdp_parameters.copy_out, is_observed),
    "unsharding": (fsdp_parameters.unshard, is_traced),
    "resharding": (fsdp_parameters.reshard, is_traced),
    "copying gradients in": (tensors.copy_gradients_in, is_observed),
    "wrapping": (tensors.wrap, is_traced),
}

served: dict[str, int] = collections.defaultdict(int)  # calls that did not go to torch, by leaf
_switch = types.SimpleNamespace(on=False)  # for a leaf that someone still holds after `disable()`
_overridden: set[str] = set()  # leaves that stand for a kernel, once someone has registered one for an `fsdp::` op


def patches() -> Iterator[_torch.Patch]:
    yield _switch, "on", True
    yield Library, "impl", _noticing_kernels(Library.impl)
    _overridden.clear()
    for name in LEAVES:
        if contracts.holds(name):
            owner, attribute = fsdp.CONTRACTS[name].place
            stock = vars(owner)[attribute]
            leaf = _in_front_of(stock, name)
            yield owner, attribute, _OpEntry(stock, leaf) if isinstance(stock, types.BuiltinFunctionType) else leaf


def _noticing_kernels(register: Callable[..., Any]) -> Callable[..., Any]:
    """Removable once the dispatcher has a quick way to tell that an op's kernels have changed."""

    @functools.wraps(register)
    def impl(self: Library, *args: Any, **kwargs: Any) -> Any:
        if self.ns == "fsdp":
            _overridden.update(name for name, contract in fsdp.CONTRACTS.items() if contract.op)
        return register(self, *args, **kwargs)

    return impl


def _in_front_of(stock: Callable[..., Any], name: str) -> Callable[..., Any]:
    ours, is_watched = LEAVES[name]
    behind = contracts.snapshot(fsdp.CONTRACTS[name])

    @functools.wraps(stock, updated=())
    def leaf(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and _switch.on and name not in _overridden and not is_watched():
            for owner, read, functions in behind:
                if read(owner) != functions:
                    break
            else:
                result = ours(*args, **kwargs)
                if result is not NotImplemented:
                    served[name] += 1
                    return result
        return stock(*args, **kwargs)

    # Dynamo passes over torch's frames here, and would otherwise compile ours.
    for function in (leaf, is_watched, _OpEntry.__call__):
        fsdp.skip_code(function.__code__)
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
