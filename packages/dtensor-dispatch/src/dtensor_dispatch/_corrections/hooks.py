"""Putting the corrections in front of torch's decisions."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from .. import _torch
from .._planning import scope
from .._planning.lru import Lru
from .._torch import decisions, rules
from .._torch.frames import hidden_from_dynamo
from . import (
    conjugates,
    convolutions,
    empty_shards,
    gathers,
    integers,
    kinds,
    lookups,
    means,
    misfits,
    outs,
    partials,
    terms,
    ties,
    views,
    whole_dims,
    writes,
)
from .decisions import Decision, Handled, HandledSharding, Remedy, Replicated, Restated
from .shares import replicated

# The first that objects to a decision has its way.
_REVIEWERS = [
    one.review
    for one in (partials, terms, whole_dims, misfits, empty_shards, means, writes, integers, lookups, conjugates)
]
_REVISION = 2  # of what the corrections put in a traced graph

_handled: Lru[HandledSharding] = Lru()  # torch does not cache these
_handled.set_limit(1024)
_handled_ops: set[_torch.Op] = set()
_switch = types.SimpleNamespace(on=False)  # for a hook that someone still holds after `disable()`


def patches() -> Iterator[_torch.Patch]:
    decide = _reviewing(getattr(*decisions.DECIDE))
    yield *decisions.DECIDE, decide
    yield *decisions.CACHED_DECIDE, decisions.new_cache(functools.partial(decide, _torch.propagator))
    yield *decisions.ON_MISS, _handling(getattr(*decisions.ON_MISS))
    yield *decisions.MERGE, gathers.merging_soundly(getattr(*decisions.MERGE))
    yield *decisions.CANDIDATES, ties.in_one_order(getattr(*decisions.CANDIDATES))
    yield from _after_each_write(views.write_back)
    for owner, name in decisions.compile_cache_keys():
        yield owner, name, _marking(getattr(owner, name))


def handlers() -> Iterator[tuple[_torch.Op, Callable[..., Any]]]:
    """To go in front of those of torch's own."""
    for op, wrap in (convolutions.HANDLERS | empty_shards.HANDLERS).items():
        if op in decisions.handlers:
            yield op, functools.partial(hidden_from_dynamo(wrap), decisions.handlers[op])
    for op, wrap in partials.HANDLERS.items():
        stock = decisions.handlers.get(op, decisions.run_without_handler)
        yield op, functools.partial(hidden_from_dynamo(wrap), stock)


def switch(on: bool) -> None:
    _switch.on = on
    forget_decisions()
    decisions.clear_torchs_caches()


def forget_decisions() -> None:
    _handled.clear()
    _handled_ops.clear()


def _reviewing(stock: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    @functools.wraps(stock)
    def decide(propagator: Any, schema: _torch.OpSchema) -> Any:
        sharding = stock(propagator, schema)
        decision = Decision(schema, sharding)
        if not _switch.on or rules.has_foreign_rule(schema.op):
            return sharding
        if not decision.given:
            return _with_remedy(sharding, whole_dims.review_factory(decision))
        specs = decision.given + decision.results
        if any(spec.tensor_meta is None for spec in specs):
            return sharding
        if empty_shards.depends_on_sizes(decision):
            scope.depend_on_sizes()
        # The tensors of a list may lie on several meshes.
        reviewers = _REVIEWERS if all(spec.mesh == decision.mesh for spec in specs) else [empty_shards.review]
        remedy = next(filter(None, (review(decision) for review in reviewers)), None)
        if isinstance(remedy, Restated):
            restated = decisions.with_argument(schema, remedy.name, remedy.value, remedy.as_keyword)
            try:
                again = decide(propagator, restated)
            except RuntimeError:  # no strategy suits an `out=`
                if handled := outs.review(decision, remedy.kind):
                    return _with_remedy(sharding, handled)
                raise
            if again.output_spec == sharding.output_spec and Decision(schema, again).used == decision.used:
                return sharding
            kinds.note(remedy.kind, schema.op)
            return again
        if isinstance(remedy, Replicated) and (handled := outs.review(decision, remedy.kind)):
            return _with_remedy(sharding, handled)
        if isinstance(remedy, Replicated):
            asked = decisions.with_specs(schema, list(_operands_for(decision, remedy)))
            kinds.note(remedy.kind, schema.op)
            sharding = stock(propagator, asked) if asked == schema else decide(propagator, asked)
            decision = Decision(schema, decisions.redistributing(sharding, schema, asked))
            remedy, sharding = writes.review(decision) or getattr(sharding, "remedy", None), decision.sharding
        return _with_remedy(sharding, remedy)

    return decide


def _with_remedy(sharding: decisions.OutputSharding, remedy: Remedy) -> decisions.OutputSharding:
    if not isinstance(remedy, Handled):
        return sharding
    return HandledSharding(
        sharding.output_spec,
        sharding.redistribute_schema,
        sharding.needs_redistribute,
        sharding.use_val_from_redistribute_schema,
        remedy,
    )


def _operands_for(decision: Decision, remedy: Replicated) -> Iterator[_torch.DTensorSpec]:
    for place, spec in enumerate(decision.given):
        yield replicated(spec, remedy.mesh_dims) if remedy.operands is None or place in remedy.operands else spec


def _handling(stock: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    @functools.wraps(stock)
    def on_miss(dispatcher: Any, op: Any, args: Any, kwargs: Any, call: Any, try_cache: bool) -> Any:
        may_cache = not decisions.is_tracing()
        sharding = _handled.get(call.schema) if op in _handled_ops and may_cache else None
        if sharding is None:
            sharding = stock(dispatcher, op, args, kwargs, call, try_cache)
            if not isinstance(sharding, HandledSharding):
                return sharding
            if may_cache and decisions.specs_in(call.schema.args_schema):  # a key leaves `out` out
                _handled_ops.add(op)
                _handled.put(call.schema, sharding)
        if call.compute_mesh.get_coordinate() is None:  # a rank outside the mesh computes nothing
            return sharding
        return sharding.remedy.handler(op, args, kwargs)

    return on_miss


def _after_each_write(listener: Callable[[_torch.Op, Any, Any], None]) -> Iterator[_torch.Patch]:
    """torch's C++ keeps the function itself, so it is the function's code that is replaced."""
    function = decisions.AFTER_WRITE
    stock = types.FunctionType(function.__code__, function.__globals__)

    @hidden_from_dynamo
    def after_write(self: Any, op: Any, args: Any, kwargs: Any, *rest: Any, stock: Any, listener: Any) -> Any:
        result = stock(self, op, args, kwargs, *rest)
        listener(op, args, kwargs)
        return result

    yield function, "__kwdefaults__", {"stock": stock, "listener": listener}
    yield function, "__code__", after_write.__code__


def _marking(stock: Callable[..., None]) -> Callable[..., None]:
    """A graph that was traced without the corrections must not be loaded with them, nor the other way round.

    Nor may another rank load it, since some corrections trace which part is this rank's.
    """

    @functools.wraps(stock)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        self.dtensor_corrections = _REVISION, dist.get_rank() if dist.is_initialized() else None

    return init
