"""Shortcuts for small Python functions that every functional collective calls, or every op under a default device.

A shortcut takes over the C entry point of torch's function, not its name, so Dynamo traces what it does on stock.
"""

import functools
from typing import Any

from ..._patching.feature import Feature
from ..._patching.fingerprint import places, stored_at
from ..._patching.patches import Patches

_FUNCTIONAL = "torch.distributed._functional_collectives"

shortcuts: dict[str, Any] = {}  # by the name of their feature


def _shortcut(name: str, place: str, *mirrors: str) -> Feature:
    def install(patches: Patches) -> None:
        if (function := stored_at(place)) is not None:
            shortcuts[name] = _made(patches.native, function, feature)
            patches.switch(shortcuts[name].switch)

    feature = Feature(name, install, (place,), mirrors)
    return feature


@functools.cache
def _made(native: Any, function: Any, feature: Feature) -> Any:
    return native.wrapper_shortcut(function, feature.watch)


FEATURES = [
    _shortcut("a collective's group", f"{_FUNCTIONAL}:_group_or_group_name"),
    _shortcut(
        "a collective's result",
        f"{_FUNCTIONAL}:_maybe_wrap_tensor",
        *places(_FUNCTIONAL, "_are_we_tracing _wrap_tensor_autograd"),
    ),
    _shortcut(
        "calls under a default device",
        "torch.utils._device:DeviceContext.__torch_function__",
        "torch.utils._device:_device_constructors",
    ),
]
