"""Functions that take tensor subclasses apart for a graph, and put its results together again.

torch generates these from 2.12. On 2.11 it walks the metadata on every call, so `around` and `wrapping` generate them,
in the same form. Those two are removable with support for 2.11.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch._functorch._aot_autograd.schemas import PlainTensorMeta

SUBCLASS_TYPE_PREFIX = "_subclass_type"  # of the globals that hold the classes of the results


def around(graph: Any, inputs: Sequence[Any], outputs: Sequence[Any], saves: bool) -> Any:
    """`graph`, for a list of arguments that has subclasses in it. If it `saves`, that follows its outputs."""
    names = {"compiled_fn": graph}
    values = "".join(f"{value}, " for index, meta in enumerate(inputs) for value in _values(f"args[{index}]", meta))
    saved = f"*results[{sum(map(_count, outputs))}:]" if saves else ""
    source = (
        "def inner_fn(args):\n"
        f"    values = [{values}*args[{len(inputs)}:]]\n"
        "    args.clear()\n"
        "    results = compiled_fn(values)\n"
        f"    return [{_results(outputs, names)}{saved}]"
    )
    return _define(source, names, "inner_fn")


def wrapping(outputs: Sequence[Any]) -> Any:
    """A function from a graph's results to a tuple of these outputs."""
    names: dict[str, Any] = {}
    return _define(f"def wrap(results): return ({_results(outputs, names)})", names, "wrap")


def only_unwraps(generated: Any) -> bool:
    """Whether torch's function does no more than take the local tensor and the mesh out of each DTensor."""
    names = {name for name in generated.__code__.co_names if not name.startswith("_expected_type")}
    needed = {"_local_tensor", "device_mesh", "compiled_fn"}
    return needed <= names <= needed | {"type", "len", "AssertionError", "append", "extend", "clear"}


def unwrapping(graph: Any, left_out: Collection[int], is_dtensor: Sequence[bool]) -> Any:
    """The same, in one expression, for a graph that does not take the values at the places `left_out`."""
    inputs = [f"input{index}" for index in range(len(is_dtensor))]
    values: list[str] = []
    for name, wraps in zip(inputs, is_dtensor, strict=True):
        values += [f"{name}._local_tensor", f"{name}._spec.mesh"] if wraps else [name]
    taken = ", ".join(value for place, value in enumerate(values) if place not in left_out)
    source = f"def unwrap(args):\n    [{', '.join(inputs)}] = args\n    return graph([{taken}])"
    return _define(source, {"graph": graph}, "unwrap")


def _define(source: str, names: dict[str, Any], name: str) -> Any:
    exec(compile(source, "<aot-glue subclasses>", "exec"), names)
    return names.pop(name)


def _count(meta: Any) -> int:
    return 1 if isinstance(meta, PlainTensorMeta) else int(meta.arg_count)


def _values(tensor: str, meta: Any) -> Iterator[str]:
    """Its inner tensors, and then the sizes and strides that are symbolic."""
    if isinstance(meta, PlainTensorMeta):
        yield tensor
        return
    for name, inner in meta.attrs.items():
        yield from _values(f"{tensor}.{name}" if name.isidentifier() else f"getattr({tensor}, {name!r})", inner)
    for method, numbers in (("size", meta.outer_size), ("stride", meta.outer_stride)):
        yield from (f"{tensor}.{method}()[{dim}]" for dim, number in enumerate(numbers) if number is None)


def _results(outputs: Sequence[Any], names: dict[str, Any]) -> str:
    return "".join(
        f"results[{meta.unwrapped_idx}], " if isinstance(meta, PlainTensorMeta) else f"{_subclass(meta, names)}, "
        for meta in outputs
    )


def _subclass(meta: Any, names: dict[str, Any]) -> str:
    inner, position = "", meta.flat_tensor_start_idx
    for name, part in meta.attrs.items():
        inner += (
            f"{name!r}: {f'results[{position}]' if isinstance(part, PlainTensorMeta) else _subclass(part, names)}, "
        )
        position += _count(part)
    # Given the source of each result in place of its value, torch says which ones it takes for the sizes and strides.
    sources = [f"results[{index}]" for index in range(meta.flat_tensor_start_idx + meta.arg_count)]
    size, stride = (
        "".join(f"{number}, " for number in numbers)
        for numbers in meta.compute_outer_size_and_stride(sources, curr_start_idx=position)
    )
    kind, context = f"{SUBCLASS_TYPE_PREFIX}{len(names)}", f"context{len(names)}"
    names[kind], names[context] = meta.original_subclass_type, meta.meta
    return f"{kind}.__tensor_unflatten__({{{inner}}}, {context}, ({size}), ({stride}))"
