"""Showing `from_local` and `redistribute` to `readers.py` and `gathers.py`."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from .._patching.patches import Patches
from .._torch import DTensor, decisions, merging
from .._torch.frames import hidden_from_dynamo
from . import gathers, layers, readers


class _Thread(threading.local):
    is_redistributing = False  # the loop may pass a call on to torch, which must not show it a second time


class Native:
    call_behind: Callable[[DTensor], Any] = staticmethod(lambda tensor: None)  # the loop's, once there is one


_thread = _Thread()


def install(patches: Patches) -> None:
    for function, ours in ((_torch.FromTorchTensor, _wrap_on_stock), (_torch.Redistribute, redistribute)):
        patches.set(function, "apply", staticmethod(_in_front(ours, function.apply)))


def _in_front(ours: Callable[..., DTensor], stock: Callable[..., DTensor]) -> Callable[..., DTensor]:
    return hidden_from_dynamo(lambda *arguments: ours(stock, *arguments))


def _wrap_on_stock(stock: Callable[..., DTensor], *arguments: Any) -> DTensor:
    result = stock(*arguments)
    node: Any = result.grad_fn
    if node is not None and not decisions.is_tracing() and (way := readers.way_back_of_wrapping(node, result.shape)):
        source, number = node.next_functions[0]
        readers.join(node, source, number, way, result.device_mesh)
    return result


def redistribute(run: Callable[..., DTensor], source: DTensor, mesh: Any, placements: Any, *options: Any) -> DTensor:
    if _thread.is_redistributing or type(placements) not in (list, tuple):
        return run(source, mesh, placements, *options)
    _thread.is_redistributing = True
    try:
        return _merged(source, placements, options, lambda target: run(source, mesh, target, *options))
    finally:
        _thread.is_redistributing = False


def _merged(source: DTensor, placements: Any, options: Any, run: Callable[[Any], DTensor]) -> DTensor:
    before = source.placements
    changes = [(old, new) for old, new in zip(before, placements, strict=False) if not _is_same(old, new, source.ndim)]
    # What a tracer or the planner calls, another rank may not. Nor does a replay of `loss_parallel` call anything.
    if not changes or decisions.is_tracing() or source.is_meta:
        return run(placements)
    if (frame := layers.caller()) is not None and frame.f_code.co_filename == merging.LOSS_FILE:
        return run(placements)
    layer = layers.layer_of(frame)
    if layer is not None and all(new.is_replicate() for _, new in changes):
        result = gathers.gathered(layer, source, placements, run)
    else:
        is_local = all(old.is_replicate() for old, _ in changes)
        gathers.drop() if is_local else gathers.before_collective(source.device_mesh)
        result = run(placements)
    node: Any = result.grad_fn
    if node is not None and not all(old.is_partial() for old, _ in changes) and (layer or _may_wait(source, options)):
        reader, edge = Native.call_behind(result) or node, node.next_functions[0]
        has_wrapped = layer is not None and not isinstance(layer.given, DTensor)
        maker, number = edge[0].next_functions[0] if has_wrapped else edge
        readers.join(reader, maker, number, (has_wrapped, before, source.shape), source.device_mesh)
        reader.feeds_one_linear = layer is not None and layer.is_linear
    return result


def _may_wait(source: DTensor, options: Any) -> bool:
    """Weights' whole gradients would all wait at once. And a reader with dtypes of its own must send in those."""
    dtypes = {one for one in decisions.tree_leaves(options) if isinstance(one, torch.dtype)}
    return not isinstance(source, torch.nn.Parameter) and dtypes <= {source.dtype}


def _is_same(old: Any, new: Any, ndim: int) -> bool:
    return bool(old == new or (type(old) is type(new) is _torch.Shard and old.dim == new.dim + ndim))
