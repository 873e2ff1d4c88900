"""Editing torch's functions, as a patch release, a nightly or a fork might."""

import ast
import contextlib
import inspect
import linecache
import re
import sys
import types

import pytest

from dtensor_dispatch._patching import fingerprint


def python_function_at(place):
    """The innermost of torch's, or None if the place holds anything else."""
    function = inspect.unwrap(fingerprint.function_in(fingerprint.stored_at(place)) or int)
    is_function = isinstance(function, types.FunctionType) and function.__code__.co_name != "<lambda>"
    return function if is_function and function.__globals__["__name__"].startswith("torch") else None


def put_edited_copy(monkeypatch, folder, place, line="pass"):
    """A copy of the function, with one more line. Unlike with `edited`, its other names keep the old one."""
    owner, name = fingerprint.locate(place)
    source = inspect.getsource(fingerprint.function_in(vars(owner)[name]))
    indent = re.match(" *", source)[0]
    path = folder / f"{place.partition(':')[2]}.py"
    path.write_text(f"from __future__ import annotations\n{'if 1:' if indent else ''}\n{source}{indent}    {line}\n")
    made = {}
    exec(compile(path.read_text(), path, "exec"), vars(sys.modules[place.partition(":")[0]]), made)
    monkeypatch.setattr(owner, name, made[name])


@contextlib.contextmanager
def edited(function, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(function, "__code__", _edited_code(function, folder))
        yield


def _edited_code(function, folder):
    """From a copy of the function's file, in which it has one more line at its end."""
    code = function.__code__
    lines = linecache.getlines(code.co_filename).copy()
    block = inspect.getblock(lines[code.co_firstlineno - 1 :])
    tree = ast.parse(f"if 1:\n{''.join(block)}").body[0] if block[0][0].isspace() else ast.parse("".join(block))
    lines.insert(code.co_firstlineno - 1 + len(block), f"{' ' * tree.body[0].body[-1].col_offset}pass\n")
    path = folder / f"{len(list(folder.iterdir()))}.py"
    path.write_text("".join(lines))
    pending = [compile(path.read_text(), str(path), "exec", dont_inherit=True)]
    while (pending[-1].co_name, pending[-1].co_firstlineno) != (code.co_name, code.co_firstlineno):
        pending += [inner for inner in pending.pop().co_consts if isinstance(inner, types.CodeType)]
    return pending[-1]
