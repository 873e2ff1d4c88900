"""Whether the functions that a leaf stands for are those that it was checked against.

They are recognised by their source, so a release that changes one and a patch by someone else look the same.
"""

import functools
import hashlib
import inspect
import linecache
import re
import types
from collections.abc import Callable
from typing import Any

from ..._torch import fsdp
from ..._torch.fsdp_sources import CHECKED
from .. import bypassed


def holds(name: str) -> bool:
    return digest(fsdp.CONTRACTS[name]) in CHECKED.get(name, ())


def digest(contract: fsdp.Contract) -> str:
    facts = [_describe(vars(owner).get(name)) for owner, name in (contract.place, *contract.behind)]
    if contract.op:
        facts += fsdp.kernels_of(contract.op)
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()[:8]


def later_patches(contract: fsdp.Contract) -> Callable[[str, Any], bool]:
    """The test of whether an attribute behind the leaf is another than it is now."""
    known = [vars(owner).get(name) for owner, name in contract.behind]
    return lambda name, value: all(value is not one for one in known)


def _describe(attribute: Any) -> str:
    value = bypassed.function_in(attribute)
    if isinstance(value, types.FunctionType):
        return _source_of(value.__code__) + _describe(vars(value).get("__wrapped__"))
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    return type(value).__name__


@functools.lru_cache(maxsize=256)
def _source_of(code: types.CodeType) -> str:
    """Without comments and spaces. Never empty, or a wrapper would pass for the function that it wraps."""
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    if not lines or not code.co_filename.startswith(fsdp.TORCH_FOLDER):
        return "someone else's, or that of a frozen program"
    return re.sub(r"#.*|\s", "", "".join(inspect.getblock(lines)))
