"""Inductor asserts the sizes and strides of each input in turn. For many inputs, one native check does that."""

import ast
import operator
from typing import Any

from . import _inductor_source, _torch

_FEWEST_INPUTS = 16


def with_one_check(call: Any, code: ast.FunctionDef | None = None) -> Any:
    """Inputs that are in every way like some which passed the assertions skip them. Any others meet them.

    `code` is for a `call` that has been rebuilt, and so differs from its file.
    """
    code = code or _inductor_source.parse(call)
    if code is None:
        return call
    places = {ast.unparse(name): place for place, name in enumerate(_inductor_source.inputs_of(code))}
    asserted = {statement: _inputs_asserted(statement, places) for statement in code.body}
    checked = sorted({place for found in asserted.values() for place in found})
    if len(checked) < _FEWEST_INPUTS:
        return call
    code.body = [statement for statement, found in asserted.items() if not found]
    unchecked, pick = _inductor_source.rebuilt(call, code), operator.itemgetter(*checked)
    passed: Any = None

    def run(args: list[Any]) -> Any:
        nonlocal passed
        if passed is not None:
            return unchecked(args) if passed.check(*pick(args)) else call(args)
        like_these = _torch.TensorGuards(*pick(args), dynamic_dims_sizes=None, dynamic_dims_strides=None)
        results = call(args)
        passed = like_these
        return results

    return run


def _inputs_asserted(statement: ast.stmt, places: dict[str, int]) -> list[int]:
    """Their places, if the statement only asserts that some inputs have fixed sizes and strides."""
    match statement:
        case ast.Expr(ast.Call(ast.Name("assert_size_stride" | "assert_size_stride_grouped"), [first, *rest], [])):
            names = [ast.unparse(one) for one in (first.elts if isinstance(first, ast.Tuple) else [first])]
            is_fixed = not any(isinstance(node, ast.Name) for one in rest for node in ast.walk(one))
            if is_fixed and all(name in places for name in names):
                return [places[name] for name in names]
    return []
