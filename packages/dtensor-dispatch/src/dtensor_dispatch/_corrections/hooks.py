"""Putting the corrections in front of torch's decisions."""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import _torch
from .._planning import scope
from .._planning.lru import Lru
from .._torch import decisions, rules, storages
from .._torch.frames import hidden_from_dynamo
from . import (
    agreement,
    conjugates,
    convolutions,
    empty_shards,
    fused,
    gathers,
    gradients,
    graphs,
    integers,
    keys,
    kinds,
    lookups,
    means,
    misfits,
    outs,
    partials,
    results,
    terms,
    ties,
    views,
    whole_dims,
    writes,
)
from .decisions import Decision, Handled, HandledSharding, Remedy, Replicated, Restated
from .kinds import Kind
from .shares import replicated

# The first that objects to a decision has its way.
_REVIEWERS = [
    one.review
    for one in (partials, terms, whole_dims, misfits, empty_shards, means, writes, fused, integers, lookups, conjugates)
]
_REPAIRS = [results.review, keys.review]
_RUNNERS = [writes.review, *_REPAIRS]  # those that leave the decision as it is
_HANDLERS = {Kind.CONVOLUTION: convolutions, Kind.EMPTY_SHARD: empty_shards, Kind.PARTIAL: partials}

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
    yield from _in_front_of(decisions.END_NAMED_WRITE, results.end_named_write)
    yield from _in_front_of(decisions.WRAP, results.wrap)
    for module in (views, lookups, keys, gradients, graphs):
        yield from module.patches()


def handlers() -> Iterator[tuple[_torch.Op, Callable[..., Any]]]:
    """To go in front of those of torch's own."""
    for kind, module in _HANDLERS.items():
        for op, ours in module.HANDLERS.items():
            stock = decisions.handlers.get(op, decisions.run_without_handler if module is partials else None)
            if stock is not None:
                yield op, functools.partial(_handle, kind, ours, stock)


def switch(on: bool) -> None:
    _switch.on = on
    if not (on and Kind.COPIED_VIEW in kinds.chosen):
        views.forget()
    keys.forget()
    forget_decisions()
    decisions.clear_torchs_caches()


def forget_decisions() -> None:
    _handled.clear()
    _handled_ops.clear()


@hidden_from_dynamo
def _handle(
    kind: Kind, ours: Callable[..., Any], stock: Callable[..., Any], op: _torch.Op, args: Any, kwargs: Any
) -> Any:
    if _switch.on and isinstance(args[0], _torch.DTensor):
        agreement.check(args[0].device_mesh, kind)
    return ours(stock, op, args, kwargs) if kinds.is_on(kind) else stock(op, args, kwargs)


def _first_remedy(decision: Decision, reviewers: Sequence[Callable[[Decision], Remedy]]) -> Remedy:
    remedies = (review(decision) for review in reviewers)
    return next((remedy for remedy in remedies if remedy and agreement.is_on(remedy.kind, decision.mesh)), None)


def _reviewing(stock: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    @functools.wraps(stock)
    def decide(propagator: Any, schema: _torch.OpSchema) -> Any:
        sharding = stock(propagator, schema)
        decision = Decision(schema, sharding)
        if not _switch.on or rules.has_foreign_rule(schema.op):
            return sharding
        if not decision.given:
            return _with_remedy(sharding, _first_remedy(decision, [whole_dims.review_factory]))
        copies_a_base = storages.is_view_op(schema.op) and decision.used[:1] != decision.given[:1]
        may_differ = agreement.check(decision.mesh, Kind.COPIED_VIEW if copies_a_base else None)
        specs = decision.given + decision.results
        if any(spec.tensor_meta is None for spec in specs):
            return sharding
        if empty_shards.depends_on_sizes(decision):
            scope.depend_on_sizes()
        # The tensors of a list may lie on several meshes.
        is_one_mesh = all(spec.mesh == decision.mesh for spec in specs)
        reviewers = _REVIEWERS if is_one_mesh else [empty_shards.review]
        reviewers = reviewers if kinds.chosen or may_differ or kinds.is_rehearsing() else []
        remedy = _first_remedy(decision, [*reviewers, *_REPAIRS] if is_one_mesh else reviewers)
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
            remedy = _first_remedy(decision, _RUNNERS) or getattr(sharding, "remedy", None)
            sharding = decision.sharding
        return _with_remedy(sharding, remedy)

    return decide


def _with_remedy(sharding: decisions.OutputSharding, remedy: Remedy) -> decisions.OutputSharding:
    if not isinstance(remedy, Handled):
        return sharding
    sharding = remedy.replayed_as or sharding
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
        if _switch.on and keys.add_dtype(op):  # torch would keep this call's decision under the old key
            return op(*args, **kwargs)
        may_cache = not decisions.is_tracing()
        sharding = _handled.get(call.schema) if op in _handled_ops and may_cache else None
        if sharding is None:
            try:
                sharding = stock(dispatcher, op, args, kwargs, call, try_cache)
            except RuntimeError:  # nothing has run, and many rules know no masks
                if not (_switch.on and lookups.drop_masks(op, args)):
                    raise
                return op(*args, **kwargs)
            if not isinstance(sharding, HandledSharding):
                return sharding
            if may_cache and not decisions.specs_in(call.schema.kwargs_schema):  # a key leaves `out` out
                _handled_ops.add(op)
                _handled.put(call.schema, sharding)
        if call.compute_mesh.get_coordinate() is None:  # a rank outside the mesh computes nothing
            return sharding
        return sharding.remedy.handler(op, args, kwargs)

    return on_miss


def _in_front_of(function: Any, ours: Callable[..., Any]) -> Iterator[_torch.Patch]:
    """torch's C++ keeps the function itself, so it is the function's code that is replaced."""

    @hidden_from_dynamo
    def call(*args: Any, ours: Any, stock: Any) -> Any:
        return ours(stock, *args)

    yield (
        function,
        "__kwdefaults__",
        {"ours": ours, "stock": types.FunctionType(function.__code__, function.__globals__)},
    )
    yield function, "__code__", call.__code__
