"""A graph takes the mesh of each DTensor as an input, and seldom reads it. This takes those out of its function."""

import ast
import collections
from typing import Any

from . import _inductor_source
from ._input_checks import with_one_check


def without_unread_inputs(call: Any) -> tuple[Any, set[int]]:
    """A lean `call` that takes only the inputs it reads, and the places of the others."""
    definition = _inductor_source.parse(call)
    inputs = _inductor_source.inputs_of(definition)
    if definition is None or not inputs:
        return call, set()
    later = [node for statement in definition.body[1:] for node in ast.walk(statement)]
    named = collections.Counter(node.id for node in later if isinstance(node, ast.Name))
    if named["args"] > 1:  # one is to clear the list
        return with_one_check(call), set()
    unread = {place for place, name in enumerate(map(ast.unparse, inputs)) if name not in named}
    inputs[:] = [name for place, name in enumerate(inputs) if place not in unread]
    return with_one_check(_inductor_source.rebuilt(call, definition), definition), unread
