"""Ending a call on torch's own path as a replay ends it, so that a rank without the loop has the same results.

torch guesses from an op's name whether it writes, and trusts a cached spec. We go by the schema and the local result.
"""

import functools
from typing import Any, cast

import torch

from .. import _torch
from .._planning.ops.effects import leaves_versions_alone, written_parameters
from .._torch import DTensor, DTensorSpec, decisions, storages
from .._torch.frames import hidden_from_dynamo
from . import kinds, views
from .decisions import Decision, Handled, Remedy


def review(decision: Decision) -> Remedy:
    """For the ops that torch's C++ would end by itself, and wrongly."""
    is_misnamed = written_parameters(decision.op) and not decisions.is_named_as_writing(decision.op)
    if decision.op.namespace == "aten" and (is_misnamed or _changes_device(decision.op)):
        return by_schema(decision)
    return None


def _changes_device(op: _torch.Op) -> bool:
    """torch takes such a result for a view, and gives it the storage of a tensor on another device."""
    name: str = op.name()
    return name.startswith("aten::to.") and name != "aten::to.dtype"


def by_schema(decision: Decision) -> Handled:
    """Run the call as decided, but past the cache of torch's C++."""
    return Handled(None, functools.partial(_run, decision.sharding), replayed_as=decision.sharding)


def _run(sharding: decisions.OutputSharding, op: _torch.Op, args: Any, kwargs: Any) -> Any:
    return _finish(op, args, kwargs, sharding, decisions.local_results(op, args, kwargs, sharding))


@hidden_from_dynamo
def end_named_write(stock: Any, dispatcher: Any, op: _torch.Op, args: Any, kwargs: Any, *rest: Any) -> Any:
    """torch's C++ leaves the end of a call to Python if the op's name says that it writes."""
    _, sharding, local, is_member, *_ = rest
    if not written_parameters(op) and sharding.output_spec is not None and op.namespace == "aten":  # such as `<<`
        kinds.note(None, op)
        return dispatcher.wrap(local, sharding.output_spec)
    if is_member and _may_reshape(op):
        return _finish(op, args, kwargs, sharding, local)
    result = stock(dispatcher, op, args, kwargs, *rest)
    if leaves_versions_alone(op) and written_parameters(op) and args:
        storages.increment_version([tensor for tensor in args[0] if isinstance(tensor, DTensor)])
    views.after_write(op, args, kwargs)
    return result


@functools.cache
def _may_reshape(op: _torch.Op) -> bool:
    results = _torch.schema_of(op).returns
    has_out = results and any(parameter.is_out for parameter in _torch.schema_of(op).arguments)
    return op.namespace == "aten" and bool(has_out or torch.Tag.inplace_view in op.tags)


def _finish(op: _torch.Op, args: Any, kwargs: Any, sharding: decisions.OutputSharding, local: Any) -> Any:
    schema = _torch.schema_of(op)
    if not schema.returns or not written_parameters(op):
        views.after_write(op, args, kwargs)
        return decisions.wrap_results(local, sharding.output_spec)
    is_one = len(schema.returns) == 1
    values, specs = ([local], [sharding.output_spec]) if is_one else (local, cast(Any, sharding.output_spec))
    results = []
    for returned, value, spec in zip(schema.returns, values, specs, strict=True):
        written = _returned_argument(op, args, kwargs, returned)
        if isinstance(written, DTensor) and isinstance(spec, DTensorSpec):
            respecify(op, written, spec)
        results.append(decisions.wrap_results(value, spec) if written is None else written)
    views.after_write(op, args, kwargs)
    return results[0] if is_one else tuple(results)


def _returned_argument(op: _torch.Op, args: Any, kwargs: Any, returned: Any) -> Any:
    for position, name in written_parameters(op) if returned.alias_info else ():
        if _torch.schema_of(op).arguments[position].alias_info.before_set & returned.alias_info.before_set:
            return args[position] if position < len(args) else kwargs[name]
    return None


def respecify(op: _torch.Op, tensor: DTensor, spec: DTensorSpec) -> None:
    """Give a DTensor that an op wrote to its new spec, and with that its new shape."""
    is_in_place = not any(parameter.is_out for parameter in _torch.schema_of(op).arguments)
    reshapes = torch.Tag.inplace_view in op.tags
    if is_in_place and tensor.placements != spec.placements:
        decisions.check_placements_may_change(op)
    elif is_in_place and not reshapes:
        return
    decisions.set_spec(tensor, spec)
    if (tensor.shape, tensor.stride()) != (spec.shape, spec.stride) if reshapes else tensor.shape != spec.shape:
        kinds.note(None, op)
        decisions.reshape_wrapper(tensor, spec)


@hidden_from_dynamo
def wrap(stock: Any, local: Any, spec: Any) -> Any:
    if type(local) is not torch.Tensor or type(spec) is not DTensorSpec or spec.tensor_meta is None:
        return stock(local, spec)
    if (
        local.dtype is not spec.tensor_meta.dtype
    ):  # torch's cache does not tell 1 from 1.0, nor one default dtype from another
        spec = decisions.with_dtype(spec, local.dtype)
    if torch.is_inference_mode_enabled() and not local.is_inference():  # a view, which must share its base's version
        with torch.inference_mode(False):
            return DTensor(local, spec, requires_grad=local.requires_grad)
    return DTensor(local, spec, requires_grad=local.requires_grad)
