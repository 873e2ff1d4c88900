"""Asking torch's sharding propagator about one call, past all of its caches."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from . import _scope, _specs, _torch
from ._core import Layout, Spec, bridge
from ._decisions import Decision, Question
from ._failures import Failure, attempt

_LAYOUTS = ("strided", "sparse_coo", "sparse_csr", "_mkldnn", "sparse_csc", "sparse_bsr", "sparse_bsc", "jagged")
# The dispatcher passes these as integers, in the order of their C++ enums.
_ENUMS = {
    "Layout": tuple(getattr(torch, name) for name in _LAYOUTS),
    "MemoryFormat": (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d),
}


class Answer(NamedTuple):
    decision: Decision
    holds_across_sizes: bool = False


class _Refused(Exception):
    """The call is one for stock. The message is the reason that is counted."""


_idle_fake_modes: list[Any] = []  # making one costs as much as the rest of a simple miss


def ask_torch(question: Question, known_output: Spec | None = None) -> Answer:
    """The shape, strides and dtype of `known_output`, if given, save inferring them with fake tensors."""
    with _scope.planning() as scope, _torch.without_torch_function():
        decision = attempt(lambda: _decide(question, known_output, scope), "torch's sharding propagation raises")
    if isinstance(decision, Failure):
        has_no_rule = decision.rejection is not None and issubclass(decision.rejection, NotImplementedError)
        if not has_no_rule or not _torch.has_kernel(question.signature.op, "CompositeImplicitAutograd"):
            return Answer(Decision(refusal=decision.reason, lasting=False))
        decision = Decision(decomposes=True)
    return Answer(decision, not scope.size_dependent)


def _decide(question: Question, known_output: Spec | None, scope: _scope.Scope) -> Decision:
    try:
        schema = _schema(question)
        sharding = _propagator(schema, known_output, scope).propagate_op_sharding_non_cached(schema)
        return _read(question, schema, sharding)
    except _Refused as refusal:
        return Decision(refusal=str(refusal))


def python_arguments(op: _torch.Op, values: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Split arguments as the dispatcher does for Python: without the defaults that can be left out."""
    args, kwargs, needed = [], {}, 0
    for parameter, value in zip(_torch.schema_of(op).arguments, values, strict=True):
        default = parameter.default_value
        is_default = parameter.has_default_value() and type(value) is type(default) and value == default
        names = _ENUMS.get(str(parameter.real_type).removeprefix("Optional[").rstrip("]"))
        if names and isinstance(value, int) and not 0 <= value < len(names):
            raise _Refused("an argument is not a layout or a memory format")
        argument = names[value] if names and isinstance(value, int) else value
        if not parameter.kwarg_only:
            args.append(argument)
            needed = needed if is_default else len(args)
        elif not is_default:
            kwargs[parameter.name] = argument
    return tuple(args[:needed]), kwargs


def _schema(question: Question) -> _torch.OpSchema:
    meshes = {bridge.mesh_from_torch(mesh): mesh for mesh in question.meshes}

    def convert(value: Any) -> Any:
        if isinstance(value, Spec):
            return _specs.torch_spec(value, meshes[value.layout.mesh])
        return [convert(item) for item in value] if isinstance(value, list) else value

    op = question.signature.op
    return _torch.op_schema(op, *python_arguments(op, convert(question.arguments)))


def _propagator(schema: _torch.OpSchema, known_output: Spec | None, scope: _scope.Scope) -> Any:
    def infer(stock: Callable[..., Any], asked: _torch.OpSchema) -> Any:
        if known_output is not None and asked is schema:
            return _specs.tensor_meta(known_output)
        return _with_fake_tensors(lambda: stock(asked))

    def inner(stock: Callable[..., Any], asked: _torch.OpSchema) -> Any:
        # Costs do not matter here: torch drops a decomposition whose parts need any redistribution.
        size_dependent = scope.size_dependent or _torch.has_foreign_rule(asked.op)
        try:
            if asked not in scope.memo:
                scope.memo[asked] = stock(asked)
        finally:
            scope.size_dependent = size_dependent
        return scope.memo[asked]

    return _torch.private_propagator(infer, inner)


def _with_fake_tensors(infer: Callable[[], Any]) -> Any:
    try:
        mode = _idle_fake_modes.pop()
    except IndexError:
        mode = _torch.FakeTensorMode()
        mode.cache_enabled = False
    with mode:
        result = infer()
    # An interruption can leave a mode half way through an op, so only one that came to no harm is used again.
    if not mode.in_kernel_invocation:
        _idle_fake_modes.append(mode)
    return result


def _read(question: Question, schema: _torch.OpSchema, sharding: Any) -> Decision:
    outputs = _outputs(question, sharding.output_spec)
    if not sharding.needs_redistribute:
        return Decision(outputs)
    wanted = sharding.redistribute_schema
    local_op = None if wanted.op is schema.op else wanted.op
    if local_op is not None and local_op.namespace != "aten":
        raise _Refused("the rule runs a custom op in place of this one")  # which may be freed under the plan
    rewrites = tuple(_rewrites(schema, wanted)) if sharding.use_val_from_redistribute_schema else ()
    return Decision(outputs, _targets(question, schema, wanted), rewrites, local_op)


def _outputs(question: Question, specs: Any) -> tuple[Spec | None, ...]:
    signature, mesh = question.signature, bridge.mesh_from_torch(question.meshes[0])
    listed = () if specs is None else specs if isinstance(specs, tuple | list) else (specs,)
    outputs = [None if spec is None else _plannable(spec) for spec in listed]
    if any(spec is not None and spec.layout.mesh is not mesh for spec in outputs):
        raise _Refused("a result lies on another mesh")
    for position, (index, output) in enumerate(zip(signature.returned, outputs, strict=False)):
        if index < 0 or output is None:
            continue
        before = question.arguments[index]
        keeps_spec = output.layout.placements == before.layout.placements and not signature.reshapes_in_place
        if keeps_spec and not _torch.schema_of(signature.op).arguments[index].kwarg_only:
            outputs[position] = None
    return tuple(outputs)


def _targets(question: Question, schema: _torch.OpSchema, wanted: _torch.OpSchema) -> tuple[Layout | None, ...]:
    targets: list[Layout | None] = []
    # torch may have flattened the lists, so only the order of the wanted specs can be trusted.
    given = [(index, spec) for index, value in enumerate(schema.args_schema) for spec in _specs_in(value)]
    needs = list(_specs_in(wanted.args_schema))
    if len(needs) != len(given):
        raise _Refused("the rule asks for other operands than the call has")
    for (index, spec), needed in zip(given, needs, strict=True):
        if spec != needed and index in question.signature.written:
            raise _Refused("the op would write to a redistributed copy")
        if spec.mesh != needed.mesh:
            raise _Refused("an argument lies on another mesh")
        targets.append(None if spec == needed else _plannable(needed).layout)
    # torch never redistributes keyword arguments, which come last.
    return (*targets, *[None] * (len(question.operands) - len(targets))) if any(targets) else ()


def _rewrites(schema: _torch.OpSchema, wanted: _torch.OpSchema) -> Iterator[tuple[int, Any]]:
    for index, value in enumerate(wanted.args_schema):
        untouched = wanted.op is schema.op and index < len(schema.args_schema) and value is schema.args_schema[index]
        if not untouched and not any(_specs_in(value)):
            yield index, tuple(value) if isinstance(value, list | tuple) else value


def _specs_in(value: Any) -> Iterator[_torch.DTensorSpec]:
    if isinstance(value, _torch.DTensorSpec):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _specs_in(item)


def _plannable(torch_spec: _torch.DTensorSpec) -> Spec:
    spec = _specs.identify(torch_spec)
    if isinstance(spec, str):
        raise _Refused(spec)
    return spec
