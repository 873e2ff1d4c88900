"""Noticing that a piece of torch is not the one that we read. Each of our packages has a copy of this file.

A *place* is an attribute of one of torch's modules or classes, written as `torch.nn:Linear.forward`. The *lock* beside
this file has the fingerprint of what each tested release keeps there. `nox -s torch_diff` writes it.
"""

import ast
import csv
import functools
import hashlib
import linecache
import pkgutil
import re
import types
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

LOCK = Path(__file__).with_name("torch-lock.tsv")
_IGNORED_FIELDS = {"annotation", "returns", "ctx", "kind", "lineno", "end_lineno", "col_offset", "end_col_offset"}
# Their wrappers differ between versions of Python, so they are only counted.
_DECORATING_MODULES = ("contextlib", "typing_extensions", "warnings", "_py_warnings")
# `inspect.getblock` is slow. A function lasts while its lines are deeper, blank, comments or closing brackets.
_LINE = r'(?:[^"\n]+|"""(?s:.*?)"""|")*'
_BLOCK = re.compile(rf"(?m)([ \t]*)(?s:@.*?\n\1)??def .*(?:\n(?:[ \t]*(?:#.*)?$|\1[ \t)\]]{_LINE}))*")


def places(owner: str, names: str) -> tuple[str, ...]:
    """`owner` is a module, or a class such as `torch.nn:Linear`."""
    return tuple(f"{owner}{'.' if ':' in owner else ':'}{name}" for name in names.split())


@functools.cache
def locate(place: str) -> tuple[Any, str]:
    """The owner, or None if this torch lacks it, and the attribute's name."""
    module, _, path = place.partition(":")
    owner, _, name = path.rpartition(".")
    try:
        return pkgutil.resolve_name(f"{module}:{owner}"), name
    except (ImportError, AttributeError):
        return None, name


def stored_at(place: str) -> Any:
    """None if the owner has no such attribute of its own."""
    owner, name = locate(place)
    return None if owner is None else vars(owner).get(name)


def function_in(attribute: Any) -> Any:
    """The function inside a property, a static or class method, or the wrapper that pybind11 puts around a method."""
    inner: Any = attribute.fget if isinstance(attribute, property) else attribute
    is_wrapper = isinstance(inner, staticmethod | classmethod) or type(inner).__name__ == "instancemethod"
    return inner.__func__ if is_wrapper else inner


def installed_release() -> str:
    import torch

    return _release_of(torch.__version__)


def tested_releases() -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_release_of, _lock())))


def changed(
    named: Collection[str], releases: Collection[str] = (), read: Callable[[str], Any] = stored_at
) -> list[str]:
    """The places that differ from the most similar of these releases, such as "2.13". By default, of this torch's."""
    lock = _lock()
    own = [name for name in lock if _release_of(name) in (releases or [installed_release()])]
    found = {place: fingerprint(read(place)) for place in named}
    columns = [lock[version] for version in own or list(lock)[-1:]]
    return min(([place for place in found if column.get(place) != found[place]] for column in columns), key=len)


def fingerprint(attribute: Any) -> str:
    """A hash of the syntax tree, less docstrings and annotations. It is the same on every version of Python."""
    if isinstance(attribute, types.ModuleType):  # whose tree would take too long, so that any edit counts
        return _digest("".join(sources_of(attribute)))
    return "-" if attribute is None else _hash(tuple(sources_of(attribute)))


def sources_of(attribute: Any) -> Iterator[str]:
    """That of a module, or of a function and of each that it wraps. Anything else is only named."""
    value = function_in(attribute)
    if isinstance(value, types.ModuleType):
        yield "".join(linecache.getlines(getattr(value, "__file__", ""), vars(value)))
    elif isinstance(value, types.FunctionType):
        is_pythons = value.__globals__.get("__name__") in _DECORATING_MODULES
        yield repr("a decorator") if is_pythons else _source_of(value.__code__, value.__code__.co_filename)
    elif isinstance(value, type | types.BuiltinFunctionType):
        yield repr(f"{value.__module__}.{value.__name__}")
    else:
        yield repr(type(value).__name__)
    if (inner := getattr(value, "__dict__", {}).get("__wrapped__")) is not None:
        yield from sources_of(inner)


@functools.lru_cache(maxsize=1024)
def _source_of(code: types.CodeType, filename: str) -> str:
    """By the code, since a patch often takes the name and the module of what it wraps."""
    text = "".join(linecache.getlines(filename)[code.co_firstlineno - 1 :])
    block = _BLOCK.match(text)
    return block[0] if block and code.co_name != "<lambda>" else repr(code.co_name)


@functools.lru_cache(maxsize=1024)
def _hash(sources: tuple[str, ...]) -> str:
    try:
        trees = [ast.parse(f"if 1:\n{text}").body[0] if text[:1].isspace() else ast.parse(text) for text in sources]
    except SyntaxError:  # the file was replaced after its import
        return "?"
    return _digest(ascii([_essence(vars(tree)["body"]) for tree in trees]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _essence(node: Any) -> Any:
    if isinstance(node, list):
        return [_essence(item) for item in node if not _says_nothing(item, len(node))]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in vars(node).items() if name not in _IGNORED_FIELDS]
    return type(node).__name__, [(name, _essence(value)) for name, value in fields if value not in (None, [])]


def _says_nothing(node: Any, siblings: int) -> bool:
    return siblings > 1 and isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@functools.cache
def _release_of(version: str) -> str:
    return ".".join(version.split(".")[:2])


@functools.cache
def _lock() -> dict[str, dict[str, str]]:
    """By version, from the oldest, and then by place."""
    (_, *versions), *rows = csv.reader(LOCK.read_text().splitlines(), delimiter="\t")
    return {version: {row[0]: row[column] for row in rows} for column, version in enumerate(versions, 1)}
