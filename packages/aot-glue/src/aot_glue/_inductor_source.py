"""Reading the function that Inductor generated for a graph, and making a changed copy of it."""

import ast
import inspect
import textwrap
import types
from typing import Any


def parse(call: Any) -> ast.FunctionDef | None:
    """None if it is not as expected."""
    function = getattr(call, "__func__", call)
    if not isinstance(function, types.FunctionType) or function.__closure__ or function.__defaults__:
        return None
    try:
        lines, first_line = inspect.getsourcelines(function)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, SyntaxError):
        return None
    match ast.increment_lineno(tree, first_line - 1).body:
        case [ast.FunctionDef(name="call", decorator_list=[]) as definition]:
            return definition
    return None


def inputs_of(definition: ast.FunctionDef | None) -> list[ast.expr]:
    """The very list of names into which the function unpacks its argument."""
    match definition:
        case ast.FunctionDef(body=[ast.Assign(targets=[ast.Tuple(elts=inputs)], value=ast.Name("args")), *_]):
            return inputs
    return []


def rebuilt(call: Any, definition: ast.FunctionDef) -> Any:
    function = getattr(call, "__func__", call)
    made: dict[str, Any] = {}
    exec(compile(ast.Module([definition], []), function.__code__.co_filename, "exec"), function.__globals__, made)
    return made["call"] if function is call else types.MethodType(made["call"], call.__self__)
