"""Inductor makes every aliased output, only for it to be replaced. This takes those out of its function."""

import ast
from collections.abc import Collection
from typing import Any

from . import _inductor_source


def without_views(call: Any, positions: Collection[int]) -> Any:
    """`call`, returning None for the plain views at `positions`. If it is not as expected, it stays as it is."""
    match _inductor_source.parse(call) if positions else None:
        case ast.FunctionDef(body=[*_, ast.Return(value=ast.Tuple(elts=results))]) as definition:
            for position in positions:
                match results[position : position + 1]:
                    case [ast.Call(func=ast.Name(id="reinterpret_tensor")) as view]:
                        results[position] = ast.copy_location(ast.Constant(None), view)
            return _inductor_source.rebuilt(call, definition)
    return call
