"""One generated function in place of AOTAutograd's wrappers. It holds only what its graph needs."""

import linecache
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from . import _dtensors, _torch, _training, _views
from ._grad_mode import ignores_grad_mode
from ._graph import Generation, Graph, Unsupported, clock
from ._unused_views import without_views


class StockWrapper(NamedTuple):
    function: Any
    inner: Any  # the graph, or for training, `apply` of its autograd function
    settings: dict[str, Any]
    static: Sequence[Any] = ()  # the graph's first inputs, such as an optimizer's state, which Dynamo does not pass


def specialise(
    stock: Callable[..., Any], wrapper: StockWrapper, examples: list[Any], graph: Graph
) -> Callable[..., Any]:
    metadata, training = wrapper.settings["runtime_metadata"], wrapper.settings["trace_joint"]
    examples = [*wrapper.static, *examples]
    if len(examples) != len(metadata.input_info):
        raise Unsupported("the graph takes other inputs than Dynamo passes")
    if wrapper.function.__code__.co_name != "runtime_wrapper":
        raise Unsupported("saved-tensor hooks were compiled into the graph")
    if training and not hasattr(wrapper.inner, "__self__"):
        raise Unsupported("torch has wrapped the autograd function")

    outputs = _views.Outputs(metadata, training, examples, len(wrapper.static))
    is_dtensor = _dtensors.which_are_dtensors(examples)

    def through_torch(*args: Any) -> Any:
        if names["call"] is None:
            Generation.advance()  # Dynamo has cached the graph by now
        # The first call does one-off work: it checks custom ops, and finishes autotuning.
        result = stock(*args)
        if names["call"] is None:
            call = (
                _training.lean_apply(wrapper.inner.__self__, notes)
                if training
                else _lean_graph(wrapper.inner, unread, is_dtensor, notes)
            )
            names["sees_grad_mode"] = not ignores_grad_mode(_dtensors.graph_inside(call))
            names["call"] = call
        return result

    names: dict[str, Any] = {
        "call": None,
        "sees_grad_mode": True,
        "through_torch": through_torch,
        "usage": graph.usage,
        "clock": clock,
        "static": wrapper.static,  # not a copy: torch empties this list to free the state of a deleted optimizer
        "grad_enabled": torch.is_grad_enabled,
        **{name: getattr(_torch, name) for name in _HELPERS},
    }
    inputs = [f"input{index}" for index in range(len(examples))]
    parameters = ", ".join(inputs[len(wrapper.static) :])
    lines = [
        "usage.last_run = next(clock)",
        f"if call is None or profiler[{_torch.PROFILING!r}]{' or transforms_active()' if training else ''}:",
        f"    return through_torch({parameters})",
        *([f"[{', '.join(inputs[: len(wrapper.static)])}] = static"] if wrapper.static else []),
        *_count_writes(wrapper.settings, is_dtensor),
        *(_call_training if training else _call_inference)(inputs, wrapper.settings),
        *_write_back(metadata),
        *_results(metadata, outputs, names),
    ]
    names.update(outputs.names)
    unread, notes = outputs.unread, graph.notes
    if outputs.uses_torch:
        notes.append("torch regenerates the views that have no fixed recipe")
    source = f"def run({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
    filename = f"<aot-glue wrapper {id(graph):x} of {graph.name}>"
    exec(compile(source, filename, "exec"), names)
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    weakref.finalize(graph, linecache.cache.pop, filename, None)
    return names.pop("run")  # type: ignore[no-any-return]


_HELPERS = (
    *("profiler", "transforms_active", "increment_version", "set_grad_enabled", "without_autocast", "mark_dynamic"),
    *("view_replay_enabled", "set_view_replay", "replay_views", "gen_alias_from_base", "increment_version_publicly"),
)


def _lean_graph(inner: Any, unread: set[int], is_dtensor: list[bool], notes: list[str]) -> Any:
    if not _torch.takes_a_list(inner):
        return lambda args: inner(*args)
    return without_views(_dtensors.lean_forward(inner, notes, is_dtensor), unread)


def _count_writes(settings: dict[str, Any], is_dtensor: list[bool]) -> Iterator[str]:
    written = settings["runtime_metadata"].mutated_graph_handled_indices_seen_by_autograd
    if settings["keep_input_mutations"] and written:
        # The slower way passes whatever watches for writes to DTensors, as torch's own wrapper does.
        is_watched = not is_dtensor or any(is_dtensor[index] for index in written)
        name = "increment_version_publicly" if is_watched else "increment_version"
        yield f"{name}(({''.join(f'input{index}, ' for index in written)}))"


def _call_inference(inputs: list[str], settings: dict[str, Any]) -> Iterator[str]:
    yield "had_grad = sees_grad_mode and grad_enabled()"
    yield "try:"
    yield "    if had_grad: set_grad_enabled(False)"
    yield f"    {_autocast(settings)}results = call([{', '.join(inputs)}])"
    yield "finally:"
    yield "    if had_grad: set_grad_enabled(True)"


def _call_training(inputs: list[str], settings: dict[str, Any]) -> Iterator[str]:
    passed = list(inputs)
    for index in settings["indices_of_inps_to_detach"]:
        passed[index] = f"{inputs[index]}.detach() if hasattr({inputs[index]}, 'detach') else {inputs[index]}"
    yield "had_grad, had_replay = grad_enabled(), view_replay_enabled()"
    yield "try:"
    yield "    if not had_grad: set_grad_enabled(True)"
    yield "    if not had_replay: set_view_replay(True)"
    yield f"    {_autocast(settings)}results = call({', '.join(passed)})"
    yield "finally:"
    yield "    if not had_replay: set_view_replay(False)"
    yield "    if not had_grad: set_grad_enabled(False)"


def _autocast(settings: dict[str, Any]) -> str:
    """The graph has its casts in it already."""
    return "with without_autocast(): " if settings["disable_amp"] else ""


def _write_back(metadata: Any) -> Iterator[str]:
    """Mutations that autograd must see are not in the graph, which returns the new values first."""
    if any(stream is not None for stream in metadata.mutated_inp_stream_indices or ()):
        raise Unsupported("an input is mutated on another stream")
    for position, index in enumerate(metadata.mutated_inp_runtime_indices):
        info, name = metadata.input_info[index], f"input{index}"
        if info.mutates_metadata or info.mutates_storage_metadata:
            raise Unsupported("the graph changes the shape or storage of an input")
        if info.mutates_data:
            target = f"({name}.detach() if {name}.requires_grad else {name})" if info.is_leaf else name
            yield f"{target}.copy_(results[{position}])"


def _results(metadata: Any, made: _views.Outputs, names: dict[str, Any]) -> Iterator[str]:
    outputs = [f"output{index}" for index in range(metadata.num_outputs)]
    for index, info in enumerate(metadata.output_info):
        yield from made.lines(index)
        if metadata.dynamic_outputs and info.dynamic_dims is not None:
            names[f"dynamic_dims{index}"] = info.dynamic_dims
            yield f"mark_dynamic({outputs[index]}, dynamic_dims{index})"
    if metadata.grad_enabled_mutation is not None:
        yield f"set_grad_enabled({metadata.grad_enabled_mutation})"
    yield f"return [{', '.join(outputs)}]"
