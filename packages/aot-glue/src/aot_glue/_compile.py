"""`torch.compile` with our backend, and a direct entry in front of the result."""

from collections.abc import Callable
from typing import Any

import torch

from . import _backend, _torch
from ._entry import with_entry
from ._torch_places import DIRECT_ENTRY


def compile(model: Callable[..., Any], options: dict[str, Any], own_backends: tuple[object, ...]) -> Any:
    """`own_backends` are the ways to ask for the package's backend, which stands for Inductor here."""
    if isinstance(model, staticmethod):
        return staticmethod(compile(model.__func__, options, own_backends))
    options = dict(options)
    if (options.get("backend") or _torch.default_backend()) in own_backends:
        options["backend"] = "inductor"
    if isinstance(options.get("options"), dict):
        options["options"] = dict(options["options"])  # torch.compile takes some out

    before = _torch.context_of(model)
    compiled: Any = torch.compile(model, **options)
    context = _torch.context_of(compiled)
    # Under export, or when it is disabled, torch.compile returns what it was given.
    if context is None or context is before or not _backend.adopt(_torch.compiler_of(context)):
        return compiled
    if DIRECT_ENTRY.why_off():
        return compiled
    if type(compiled) is _torch.OptimizedModule:
        _give_module_an_entry(compiled)
        return compiled
    return with_entry(compiled, context)


_give_module_an_entry = _torch.forward_replacer(with_entry)
