"""A layer: a module whose only hooks are those of torch's parallel styles. Native code does what they would.

It recognises them by their code. Removable once torch calls such a module, and its hooks, without Python.
"""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.distributed.tensor.parallel import PrepareModuleInput, PrepareModuleOutput

from ..._patching.feature import Feature
from ..._patching.fingerprint import function_in, locate, places, stored_at
from ..._patching.patches import Patches

_STYLE = "torch.distributed.tensor.parallel.style"
_DISTRIBUTE_MODULE = "torch.distributed.tensor._api:distribute_module"
# The functions that native code recognises, each with its `Role` in hooks.pxi.
_OF_LINEAR = {"torch.nn:Linear.forward": "LINEAR_FORWARD", "torch.nn:Module.__getattr__": "MODULE_GETATTR"}
_OF_MODULES = {"torch.nn:Module._wrapped_call_impl": "MODULE_CALL", "torch.nn:Module._call_impl": "MODULE_CALL_IMPL"}
_OF_STYLES = {
    f"{_STYLE}:{style}Parallel._prepare_{side}_fn": f"{style}_{side}".upper()
    for style in ("Colwise", "Rowwise", "Sequence")
    for side in ("input", "output")
}
# The hooks of the other two styles are lambdas in `_apply`, which call these.
_PREPARING = {
    f"{_STYLE}:PrepareModuleInput._prepare_input_fn": "PREPARE_INPUT",
    f"{_STYLE}:PrepareModuleInput._prepare_input_kwarg_fn": "PREPARE_KEYWORDS",
    f"{_STYLE}:PrepareModuleOutput._prepare_out_fn": "PREPARE_OUTPUT",
}


class _AnyCallable:
    """Its `tp_call` slot holds the function that Python gives every class with a `__call__`."""

    def __call__(self) -> None: ...


def _install(patches: Patches) -> None:
    native = patches.native
    known = [(code, native.Role[role], style) for code, role, style in known_code()]
    native.bind_styles(STYLES.watch, known, _AnyCallable, functools.partial, PrepareModuleInput, PrepareModuleOutput)
    for place in STYLES.wraps:
        patches.wrap(place, functools.partial(_taking_over, native))
    patches.switch(native.switch_module_calls)


STYLES = Feature(
    "parallel styles",
    _install,
    mirrors=(
        *_OF_MODULES,
        *_OF_STYLES,
        *_PREPARING,
        _DISTRIBUTE_MODULE,
        *places(_STYLE, "PrepareModuleInput._prepare_input_arg PrepareModuleInput._apply PrepareModuleOutput._apply"),
        *places("torch.distributed.tensor._api:DTensor", "from_local redistribute to_local placements"),
    ),
    wraps=tuple(dict.fromkeys(f"{place.rpartition('.')[0]}._apply" for place in (*_OF_STYLES, *_PREPARING))),
    also="`tp_call` of `nn.Module` and its subclasses, which no tracer sees",
)
FEATURES = [STYLES, Feature("linear layers", mirrors=tuple(_OF_LINEAR))]


def known_code() -> Iterator[tuple[types.CodeType, str, str]]:
    """Each with its role, and the name that its calls are counted under. Code that has changed is left out."""
    for place, role in (_OF_LINEAR | _OF_MODULES | _OF_STYLES).items():
        if not STYLES.changed((place,)):
            yield function_in(stored_at(place)).__code__, role, locate(place)[0].__name__
    yield from ((code, "DISTRIBUTED_HOOK", "Module") for code in _hooks_in(_DISTRIBUTE_MODULE))
    for place, role in _PREPARING.items():
        (style, method), hooks = locate(place), _hooks_in(f"{place.rpartition('.')[0]}._apply")
        yield from ((code, role, style.__name__) for code in hooks if code.co_names == (method,))


def _hooks_in(place: str) -> list[types.CodeType]:
    """The lambdas of a function that close over a mesh and then one more thing."""
    constants = () if STYLES.changed((place,)) else inspect.unwrap(stored_at(place)).__code__.co_consts
    lambdas = [code for code in constants if getattr(code, "co_name", None) == "<lambda>"]
    return [code for code in lambdas if code.co_freevars[:-1] == ("device_mesh",)]


def _taking_over(native: Any, apply: Callable[..., Any]) -> Callable[..., Any]:
    """A class that is defined after `enable()` does not inherit our `tp_call`."""

    def applied(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(module, nn.Module):
            native.take_over_class(type(module))
        return apply(self, module, *args, **kwargs)

    return applied
