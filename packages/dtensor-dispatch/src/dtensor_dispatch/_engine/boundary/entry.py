"""Putting our boundary in the place of torch's. Removable once torch's own is native."""

import torch

from ... import _torch
from ..._patching.fingerprint import function_in, locate, stored_at
from ..._patching.patches import Patches
from ..._reasons import Reason

_stock_attributes: dict[str, object] = {}  # of DTensor, as they were before we first replaced them


def replace(patches: Patches, place: str) -> None:
    owner, name = locate(place)
    ours = getattr(patches.native, name)
    if name not in _stock_attributes:
        _stand_for(ours, name, function_in(stored_at(place)))
        _stock_attributes[name] = stored_at(place)
    setattr(owner, name, _stock_attributes[name])  # ours is still here if someone has put it back after `disable()`
    is_static = name == "from_local"
    patches.set(owner, name, patches.native.StaticFromLocal(_torch.stock_boundary[name]) if is_static else ours)


def _stand_for(ours: _torch.Function, name: str, stock: _torch.Function) -> None:
    _torch.stock_boundary[name] = vars(ours)["__wrapped__"] = stock
    for attribute in ("__module__", "__qualname__", "__doc__"):
        setattr(ours, attribute, getattr(stock, attribute))
    # Dynamo cannot read compiled code, so it puts the call in the graph. The graph finds it by module and name, also
    # after `disable()`.
    vars(_torch.tensor_api).setdefault(name, ours)
    torch.compiler.allow_in_graph(ours)
    if name == "from_local":  # Dynamo looks this one up by name, and from now on would find ours
        torch.compiler.allow_in_graph(stock)
        _torch.trace_like_stock_from_local(ours, stock)


def count_stock_calls(patches: Patches) -> None:
    """torch makes a node for each forward, and applies it for each backward."""
    counting = patches.native.counted_as_fallback
    for name, function in _torch.BOUNDARY_FUNCTIONS:
        node = _torch.node_class(function)
        patches.set(node, "__init__", counting(name, str(Reason.STOCK_FUNCTION), node.__init__, False))
        patches.set(node, "apply", counting(f"{name} backward", str(Reason.STOCK_FORWARD), node.apply, True))
