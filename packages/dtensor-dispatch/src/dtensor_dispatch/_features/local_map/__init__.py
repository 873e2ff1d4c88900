"""The shortcut of the function behind `local_map`. Removable once torch's costs little more than the boundary does."""

import functools
import inspect
from typing import Any

from ..._patching.feature import Feature
from ..._patching.fingerprint import places, stored_at
from ..._patching.patches import Patches

_BODY = "torch.distributed.tensor.experimental._func_map:_local_map_wrapped"


def _install(patches: Patches) -> None:
    """By its C entry point, so that functions which were mapped before `enable()` get it too."""
    patches.switch(_shortcut(patches.native, stored_at(_BODY)).switch)


@functools.cache
def _shortcut(native: Any, body: Any) -> Any:
    code = inspect.unwrap(body).__code__
    return native.local_map_shortcut(body, code.co_varnames[: code.co_argcount], LOCAL_MAP.watch)


LOCAL_MAP = Feature(
    "local_map",
    _install,
    replaces=(_BODY,),
    mirrors=places("torch.distributed.tensor._api:DTensor", "from_local redistribute to_local placements"),
)
FEATURES = [LOCAL_MAP]
