"""The public functions. They load the rest only on a torch that it was tested with."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ._graph import Explanation
from ._patching.fingerprint import installed_release, tested_releases
from ._torch_places import IN_PLACE


@functools.cache
def _untested_torch() -> str | None:
    """A description of this torch, unless it is a tested release that has every name that the package binds."""
    if installed_release() not in tested_releases():
        return f"torch {torch.__version__}"
    try:
        from . import _torch  # noqa: F401
    except (ImportError, AttributeError) as error:
        return f"this torch {torch.__version__} ({error})"
    return None


@functools.cache
def _is_supported() -> bool:
    if untested := _untested_torch():
        warnings.warn(
            f"aot-glue is untested on {untested}, so it leaves the work to torch.compile. "
            f"To use it, install torch {tested_releases()[0]} to {tested_releases()[-1]}.",
            RuntimeWarning,
            stacklevel=3,
        )
    return not untested


def compile(model: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`torch.compile`, with the same options, as a call or a decorator."""
    if not _is_supported():
        return torch.compile(model, **options)
    if model is None:
        return lambda model: compile(model, **options)
    from . import _compile

    return _compile.compile(model, options, own_backends=("aot_glue", backend))


def compile_in_place(module: torch.nn.Module, **options: Any) -> None:
    """`module.compile(**options)`: the module keeps its class, and the names of its parameters."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"compile_in_place needs an nn.Module, got {type(module).__name__}")
    if not _is_supported() or IN_PLACE.why_off():
        return module.compile(**options)
    from . import _torch

    setattr(module, _torch.IN_PLACE, compile(_torch.inner_call_of(module), **options))


def backend(graph_module: torch.fx.GraphModule, example_inputs: list[Any], **settings: Any) -> Callable[..., Any]:
    """Inductor, with the specialised wrapper alone. `torch.compile(backend="aot_glue")` finds this."""
    if not _is_supported():
        # Inductor's documented entry: the binding module cannot be trusted to import here.
        from torch import _inductor as inductor

        patches = settings.get("options") or inductor.list_mode_options(settings.get("mode", "default"))
        return inductor.compile(graph_module, example_inputs, patches)  # type: ignore[no-any-return]
    from . import _backend

    return _backend.compile_with_inductor(graph_module, example_inputs, settings)


def _reset() -> None:
    if _is_supported():
        from . import _backend

        _backend.reset()


backend.reset = _reset  # type: ignore[attr-defined]  # torch._dynamo.reset() looks for this


def explain(compiled: Callable[..., Any]) -> list[Explanation]:
    """Say, for each graph that `compiled` has so far, which path it takes and why."""
    if not _is_supported():
        return [Explanation("every graph", "stock", f"{_untested_torch()} is untested")]
    from . import _explain

    return _explain.explain(compiled)
