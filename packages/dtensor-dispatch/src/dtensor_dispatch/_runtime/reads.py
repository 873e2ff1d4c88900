"""The reads of placements and meshes that have a shortcut: those that cost other people's hooks the most.

A shortcut belongs to torch's function, not to its name, so a patch of that name goes in front of it.
"""

import sys
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _torch
from .._torch import DeviceMesh, Partial, Placement, Replicate, Shard, StridedShard
from .._torch import reads as places
from . import bypassed

if TYPE_CHECKING:
    from ..native._native import Loop, Shortcut

_POSITIONAL = ""  # in place of the name of a parameter that is never passed by name


class Read(NamedTuple):
    owner: type
    name: str
    function: Any
    parameter: str | None  # the one after `self`
    bypassed: Sequence[tuple[object, str]]  # the functions that torch's calls in turn


def shortcuts(loop: "Loop") -> list["Shortcut"]:
    """One for each read that is still torch's own. They are all off."""
    found = [loop.shortcut(read, _is_patch) for read in _mesh_reads()]  # these check each first answer themselves
    for read, arguments in _placement_reads():
        shortcut = loop.shortcut(read, _is_patch)
        if _agrees_with_torch(shortcut, read, arguments):
            found.append(shortcut)
    return found


def _mesh_reads() -> Iterator[Read]:
    reads: list[tuple[str, str | None, list[tuple[object, str]]]]
    reads = [("__getitem__", "mesh_dim_names", places.BEHIND_SUBMESHES)]
    if sys.version_info < (3, 14):  # from then on, looking for patches would cost more than these save
        reads += [
            ("size", "mesh_dim", places.BEHIND_SIZES),
            ("shape", None, places.BEHIND_SIZES),
            ("get_group", "mesh_dim", places.BEHIND_GROUPS),
            ("get_local_rank", "mesh_dim", places.BEHIND_LOCAL_RANKS),
            ("get_rank", None, places.BEHIND_RANKS),
        ]
    for name, parameter, behind in reads:
        function = _function_in(vars(DeviceMesh).get(name))
        parameters = ("self", parameter) if parameter else ("self",)
        if not _is_patch(name, function) and _parameters_of(function) == parameters:
            yield Read(DeviceMesh, name, function, parameter, behind)


def _placement_reads() -> Iterator[tuple[Read, list[tuple[Any, ...]]]]:
    """Each with the arguments to check it on."""
    samples = [Shard(0), Shard(-1), StridedShard(0, split_factor=2), Replicate(), Partial(), Partial("max")]
    methods: list[tuple[str, str | None, list[tuple[Any, ...]]]] = [
        ("__eq__", _POSITIONAL, [(other,) for other in samples]),
        ("dim", None, [()]),
        ("reduce_op", None, [()]),
        ("is_shard", "dim", [(), (0,), (-1,)]),
        ("is_replicate", None, [()]),
        ("is_partial", "reduce_op", [()]),
    ]
    for owner in places.NATIVE_PLACEMENTS:
        subjects = [sample for sample in samples if issubclass(type(sample), owner)]
        for name, parameter, rests in methods:
            function = _function_in(vars(owner).get(name))
            if isinstance(function, types.BuiltinFunctionType) and function.__module__ == places.PLACEMENTS_MODULE:
                arguments = [(subject, *rest) for subject in subjects for rest in rests]
                yield Read(owner, name, function, parameter, ()), arguments
    # From torch 2.12, the placements' metaclass answers `isinstance` in Python.
    function = vars(type(Shard)).get(name := "__instancecheck__")
    if not _is_patch(name, function):
        arguments = [(kind, sample) for kind in (Placement, *map(type, samples)) for sample in samples]
        yield Read(type(Shard), name, function, _POSITIONAL, ()), arguments


def _agrees_with_torch(shortcut: "Shortcut", read: Read, arguments: list[tuple[Any, ...]]) -> bool:
    expected = [read.function(*each) for each in arguments]
    try:
        shortcut.switch(True)
        return [read.function(*each) for each in arguments] == expected
    finally:
        shortcut.switch(False)


def _function_in(attribute: Any) -> Any:
    """The function inside a property, or inside the wrapper that pybind11 puts around a method."""
    inner: Any = attribute.fget if isinstance(attribute, property) else attribute
    return inner.__func__ if type(inner).__name__ == "instancemethod" else inner


def _parameters_of(function: types.FunctionType) -> tuple[str, ...]:
    return function.__code__.co_varnames[: function.__code__.co_argcount]


def _is_patch(name: str, attribute: Any) -> bool:
    return attribute is not _torch.resolve_group and bypassed.is_patch(name, _function_in(attribute))
