"""The Dynamo backend: compile as torch would, watch AOTAutograd wrap the result, and wrap it again, for less."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from . import _async_inputs, _dtensor_views, _guards, _torch, _wrapper
from ._graph import Generation, Graph, Unsupported, Usage, activity, clock
from ._patching.feature import WATCHED
from ._torch_places import WRAPPER

_watching = threading.RLock()
_used_compilers: list[Any] = []  # since the last reset, which must reach them: CUDA graphs depend on it


class _Specialising:
    """Mixed into torch's own compilers, so that all else that torch reads from one stays as it is."""

    def __call__(self, graph_module: Any, example_inputs: list[Any], **settings: Any) -> Callable[..., Any]:
        compile_graph = functools.partial(super().__call__, **settings)  # type: ignore[misc]
        return _compile(self, compile_graph, graph_module, example_inputs)

    def __eq__(self, other: object) -> bool:
        """Equal compilers share Dynamo's cache. Ours must share it neither with stock nor with a vendored copy."""
        return type(other) is type(self) and super().__eq__(other)


class _InductorCompiler(_Specialising, _torch.InductorCompiler):  # type: ignore[misc]
    pass


class _NamedCompiler(_Specialising, _torch.NamedCompiler):  # type: ignore[misc]
    pass


_SPECIALISING = {_torch.InductorCompiler: _InductorCompiler, _torch.NamedCompiler: _NamedCompiler}


def adopt(compiler: Any) -> bool:
    """Make a compiler that `torch.compile` has just built specialise its graphs. False if it is of another kind."""
    if type(compiler) not in _SPECIALISING:
        return False
    compiler.__class__ = _SPECIALISING[type(compiler)]
    return True


def compile_with_inductor(graph_module: Any, example_inputs: list[Any], settings: dict[str, Any]) -> Callable[..., Any]:
    compiler = _torch.inductor_compiler(settings)
    if compiler not in _used_compilers:
        _used_compilers.append(compiler)
    return _compile(compiler, compiler, graph_module, example_inputs)


def reset() -> None:
    """Pass on `torch._dynamo.reset()` to the compilers that `compile_with_inductor` made."""
    while _used_compilers:
        _used_compilers.pop().reset()


def _compile(
    compiler: object, compile_graph: Callable[..., Any], graph_module: Any, example_inputs: list[Any]
) -> Callable[..., Any]:
    trace = _torch.current_trace()
    remakes_views = trace is not None and _torch.is_known_to_use_aot(compiler)
    notes: list[str] = []
    with_views = _dtensor_views.take_out(graph_module, notes) if remakes_views else None
    refusal = WRAPPER.why_off()
    watching: Any = contextlib.nullcontext([]) if refusal else _runtime_wrappers()
    with watching as seen, _async_inputs.keeping_gradients(example_inputs, notes):
        stock = compile_graph(graph_module, example_inputs)
    if trace is None:
        return stock  # type: ignore[no-any-return]
    _guards.replace_dtensor_guards(trace, notes)

    ending = getattr(graph_module, "compile_subgraph_reason", None)
    name = f"{trace.root_tx.f_code.co_name} [{_torch.compile_id()}]"
    whole = ending is not None and not ending.graph_break
    graph = Graph(name, compiler, whole, trace.frame_state, notes=notes)
    try:
        if refusal:
            raise Unsupported(refusal)
        run = _wrapper.specialise(stock, _outermost(seen, stock), example_inputs, graph)
    except Unsupported as reason:
        graph.refusal = str(reason)
        run = _passing_on(stock, graph.usage)
    if with_views is not None:
        run = _followed_by(with_views, run)
    kept = {name: value for name, value in getattr(stock, "__dict__", {}).items() if not name.startswith("_")}
    vars(run).update(kept, aot_glue_graph=graph)
    if activity.collected is not None:
        activity.collected.add(graph)
    return run


@contextlib.contextmanager
def _runtime_wrappers() -> Iterator[list[_wrapper.StockWrapper]]:
    """Note the wrappers that this thread makes. Removable once torch hands a backend its metadata."""
    seen, thread = [], threading.get_ident()
    with _watching:
        create = getattr(*_torch.RUNTIME_WRAPPER_FACTORY)

        def create_and_note(inner: Any, **settings: Any) -> Any:
            wrapper = create(inner, **settings)
            if threading.get_ident() == thread:
                seen.append(_wrapper.StockWrapper(wrapper, inner, settings))
            return wrapper

        setattr(create_and_note, WATCHED, create)  # a graph may be compiled while another is
        setattr(*_torch.RUNTIME_WRAPPER_FACTORY, create_and_note)
        try:
            yield seen
        finally:
            setattr(*_torch.RUNTIME_WRAPPER_FACTORY, create)


def _outermost(seen: list[_wrapper.StockWrapper], stock: Any) -> _wrapper.StockWrapper:
    if not seen:
        raise Unsupported("the backend does not use AOTAutograd")
    called, static = _torch.runtime_wrapper_of(stock)
    for wrapper in seen:
        if wrapper.function is called:
            return wrapper._replace(static=static)
    raise Unsupported("torch rearranges the inputs first, as it does for mutated ones that alias each other")


def _followed_by(with_views: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: with_views(run(*args), args)


def _passing_on(stock: Callable[..., Any], usage: Usage) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        if not usage.last_run:
            Generation.advance()  # Dynamo has cached the graph by now
        usage.last_run = next(clock)
        return stock(*args)

    return run
