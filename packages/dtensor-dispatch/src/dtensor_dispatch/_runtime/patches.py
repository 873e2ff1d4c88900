"""The attributes of torch's that are replaced while we are on."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import _torch
from .._planning import scope
from .._torch import libraries
from . import bypassed, fsdp, layers, local_map, reads

if TYPE_CHECKING:
    from ..native._native import Loop

_ALWAYS_SERVED = ("aten::", "prims::", "_c10d_functional::")
_COMPOSITE_OPS = ("linear", "matmul", "layer_norm", "rms_norm")  # none returns a view of an argument
_AUTOGRAD_FUNCTIONS = (
    ("from_local", _torch.FromTorchTensor),
    ("to_local", _torch.ToTorchTensor),
    ("redistribute", _torch.Redistribute),
    *(("redistribute", function) for _, _, function in _torch.REDISTRIBUTE_BACKWARD_FUNCTIONS),
)
_INHERITED = object()  # the owner had no attribute of its own


class _Applied(NamedTuple):
    owner: object
    name: str
    value: object
    original: Any


def _reporting_dict(changed: Callable[[Iterable[_torch.Op]], None]) -> type:
    """A class for torch's tables of sharding rules, which calls `changed` with the ops that each change adds."""

    def reporting(name: str) -> Callable[..., Any]:
        def method(self: dict[Any, Any], *args: Any, **kwargs: Any) -> Any:
            known = set(self)
            try:
                return getattr(dict, name)(self, *args, **kwargs)
            finally:
                changed(self.keys() - known)

        return method

    changers = ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update")
    return type("Rules", (dict,), {"__slots__": (), **{name: reporting(name) for name in changers}})


class Patches:
    def __init__(self, loop: "Loop", clear_cache: Callable[[], None]) -> None:
        self._loop, self._clear_cache = loop, clear_cache
        self._applied: list[_Applied] = []
        self._stock_attributes: dict[str, Any] = {}  # of DTensor, as they were before we first replaced them
        self._follows_libraries = False
        self._rules_class = _reporting_dict(self._rules_changed)
        self._watched_rules: list[dict[Any, Any]] = []
        self._shortcuts = [*reads.shortcuts(loop), *local_map.shortcuts(loop)]
        for name in _COMPOSITE_OPS:  # first, since other kernels of ours would take their place
            loop.install_composite_kernel(getattr(torch.ops.aten, name).default)
        for name in _torch.all_op_names():
            if name.startswith(_ALWAYS_SERVED):
                loop.install_kernel(*name.partition(".")[::2])
        for op in _torch.functional_collectives():
            loop.install_collective_kernels(op)
        bypassed.ours[:] = loop.boundary.values()

    def apply(self) -> None:
        self.undo()  # in case the last was interrupted
        try:
            self._watch_rules()
            gc.callbacks.append(self._loop.before_collection)
            for owner, name, value in self._replacements():
                self._applied.append(_Applied(owner, name, value, vars(owner).get(name, _INHERITED)))
                setattr(owner, name, value)
            for name in self._loop.boundary:
                self._replace_boundary(name)
            self._loop.take_over_calls(torch.nn.Module, True)
            for shortcut in self._shortcuts:
                shortcut.switch(True)
        except BaseException:
            self.undo()
            raise

    def undo(self) -> None:
        """What someone else has put in front of ours stays. Ours then passes their calls on to torch."""
        self._loop.take_over_calls(torch.nn.Module, False)
        for shortcut in self._shortcuts:
            shortcut.switch(False)
        for name, stock in self._stock_attributes.items():
            current = vars(_torch.DTensor).get(name)
            if bypassed.is_ours(current) or isinstance(current, self._loop.StaticFromLocal):
                setattr(_torch.DTensor, name, stock)
        while self._applied:
            owner, name, value, original = self._applied[-1]
            if vars(owner).get(name) is value:
                delattr(owner, name) if original is _INHERITED else setattr(owner, name, original)
            self._applied.pop()
        while self._watched_rules:
            self._loop.set_dict_class(self._watched_rules[-1], dict)
            self._watched_rules.pop()
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._loop.before_collection)

    def _watch_rules(self) -> None:
        """Removable once torch has a hook for saying that its rules have changed."""
        for name in _torch.RULE_TABLES:
            rules = getattr(_torch.propagator, name)
            self._serve(list(rules))
            if type(rules) is dict:  # it stays the same object, since others may hold it
                self._watched_rules.append(rules)
                self._loop.set_dict_class(rules, self._rules_class)

    def _replacements(self) -> Iterator[_torch.Patch]:
        yield from scope.patches()
        yield from layers.patches(self._loop)
        yield from fsdp.patches(self._loop)
        for owner, name in _torch.CACHE_CLEARERS:
            yield owner, name, self._also_clearing_ours(getattr(owner, name))
        # These only count. torch makes a node for each forward, and applies it for each backward.
        counting = self._loop.counting_as_fallback
        for name, function in _AUTOGRAD_FUNCTIONS:
            node = _torch.node_class(function)
            yield node, "__init__", counting(name, "torch's own function was called", node.__init__)
            yield node, "apply", counting(f"{name} backward", "the forward went to torch", node.apply)

    def _replace_boundary(self, name: str) -> None:
        """Removable once torch's own boundary is native. Someone else's patch is left in place."""
        ours, current = self._loop.boundary[name], vars(_torch.DTensor).get(name)
        if bypassed.is_patch(name, current):
            return
        if name not in self._stock_attributes:
            stock = _torch.stock_boundary[name] = bypassed.function_in(current)
            self._stock_attributes[name] = current
            for attribute in ("__module__", "__qualname__", "__doc__"):
                setattr(ours, attribute, getattr(stock, attribute))
            vars(ours)["__wrapped__"] = stock
            # Dynamo cannot read compiled code, so it puts the call in the graph. The graph finds it by module and
            # name, also after `undo`.
            vars(_torch.tensor_api).setdefault(name, ours)
            torch.compiler.allow_in_graph(ours)  # type: ignore[no-untyped-call]
            if name == "from_local":  # Dynamo looks this one up by name, and from now on would find ours
                torch.compiler.allow_in_graph(stock)  # type: ignore[no-untyped-call]
                _torch.trace_like_stock_from_local(ours, stock)
        is_static = name == "from_local"
        setattr(_torch.DTensor, name, self._loop.StaticFromLocal(_torch.stock_boundary[name]) if is_static else ours)

    def _rules_changed(self, new_ops: Iterable[_torch.Op]) -> None:
        self._serve(new_ops)
        self._clear_cache()

    def _serve(self, ops: Iterable[_torch.Op]) -> None:
        for op in ops:
            if op.namespace != "aten":
                self._follow_libraries()
                self._loop.install_kernel(*op.name().partition(".")[::2])

    def _follow_libraries(self) -> None:
        """Take our kernel off a custom op when its library is destroyed. Like the kernels, this outlasts `undo`."""
        if self._follows_libraries:
            return
        self._follows_libraries = True
        libraries.call_when_ops_are_undefined(self._remove_kernels)

    def _remove_kernels(self, names: Iterable[str]) -> None:
        for name in names:
            self._loop.remove_kernel(*name.partition(".")[::2])

    def _also_clearing_ours(self, clear: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(clear)
        def both(*args: Any) -> Any:
            self._clear_cache()
            return clear(*args)

        return both
