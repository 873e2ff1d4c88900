"""Noticing the calls that make, write to and read a view that had to be redistributed. `copies.py` does the rest."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _torch
from .._core import Layout
from .._engine import specs
from .._engine.ops.effects import written_in
from .._torch import DTensor, DTensorSpec, decisions, storages
from .._torch.frames import hidden_from_dynamo, is_called_by
from . import copies, facts, kinds
from .decisions import dtype_of

_slot: Any = inspect.getattr_static(*storages.LOCAL_TENSOR)


class _Seen:
    """Until these happen, nothing pays for them."""

    traced_copy = False
    stale_copy = False


def are_followed() -> bool:
    """Also if the correction is skipped, so that a lost write can be warned of."""
    return kinds.is_on(kinds.Kind.COPIED_VIEW) or kinds.is_skipped(kinds.Kind.COPIED_VIEW)


def forget() -> None:
    copies.real.clear()
    if _Seen.stale_copy:
        setattr(*storages.LOCAL_TENSOR, _slot)
    _Seen.traced_copy = _Seen.stale_copy = False


@contextlib.contextmanager
def torchs_own_slot() -> Iterator[None]:
    """The native module reads its offset as it loads, which may be long after the corrections came on."""
    if _Seen.stale_copy:
        setattr(*storages.LOCAL_TENSOR, _slot)
    try:
        yield
    finally:
        if _Seen.stale_copy:
            setattr(*storages.LOCAL_TENSOR, _watched_slot())


def note_replayed_copy(op: _torch.Op, args: list[Any], made: torch.Tensor, layout: Layout) -> None:
    source = _torch.spec_of(args[0])
    _note_copy(op, args, _slot.__get__(args[0]), source, made, specs.in_layout(source, layout))


def noting_copies(stock: Callable[..., None]) -> Callable[..., None]:
    @hidden_from_dynamo
    def redistribute_operands(call: Any, wanted: _torch.OpSchema, *rest: Any) -> None:
        if not storages.is_view_op(wanted.op):
            return stock(call, wanted, *rest)
        given, source, target = call.local_args, call.flat_args_schema[0], decisions.specs_in(wanted.args_schema)[0]
        # After a write, autograd takes the view again. A graph would keep that collective, although nothing reads it.
        records = copies.records_for(given[0]) if _Seen.traced_copy else None
        twin = records.written_copy_of(given[0], source, target) if records and records is not copies.real else None
        if twin is not None:
            call.local_args, call.flat_args_schema[0] = (twin.clone(), *given[1:]), target
        stock(call, wanted, *rest)
        if (made := call.local_args[0]) is not given[0]:
            if type(made) is torch.Tensor and made.is_inference() and not given[0].is_inference():
                with torch.inference_mode(False), storages.unseen(False):  # or its views could not share a version
                    made = storages.geometry_of(made).over(made.untyped_storage())
                call.local_args = (made, *call.local_args[1:])
            _note_copy(wanted.op, given, given[0], source, made, target)

    return redistribute_operands


def _note_copy(op: _torch.Op, args: Any, base: Any, source: DTensorSpec, made: Any, target: DTensorSpec) -> None:
    base, made = storages.without_async(base), storages.without_async(made)
    records = copies.records_for(made) if are_followed() else None
    if records is None or copies.records_for(base) is not records or not _gives_a_view(op, source, args):
        return
    if records is copies.real:
        then = storages.geometry_of(made), storages.geometry_of(base), storages.version_of(base)
    elif kinds.is_rehearsing() or storages.is_in_a_graph(made):
        then, _Seen.traced_copy = (made, base, 0), True
    else:  # as when torch makes the example of an input that is a view. Its base is no part of the graph.
        return
    if copies.address_of(made) != copies.address_of(base):
        records.add(copies.Copy(op, args, base, source, target, then), made)


def _gives_a_view(op: _torch.Op, spec: DTensorSpec, args: Any) -> bool:
    """Under inference mode an op such as `reshape` arrives whole, and on a plain tensor it may copy."""
    if not _may_copy(op):
        return True
    with storages.unseen(False):
        plain = torch.empty_strided(spec.shape, spec.stride, dtype=dtype_of(spec), device="meta")
        positional = sum(not parameter.kwarg_only for parameter in _torch.schema_of(op).arguments)
        result = op(plain, *args[1:positional])
    return bool(result.untyped_storage() is plain.untyped_storage())


@functools.cache
def _may_copy(op: _torch.Op) -> bool:
    return op.name().partition(".")[0] in ("aten::reshape", "aten::flatten", "aten::ravel")


def after_write(op: _torch.Op, args: Any, kwargs: Any) -> None:
    """Call this once an op that writes has run."""
    if not (copies.real.copies or facts.by_address or _Seen.traced_copy) or torch.Tag.inplace_view in op.tags:
        return
    for position, name in written_in(op, args, kwargs):
        value = args[position] if position < len(args) else kwargs.get(name)
        for tensor in value if isinstance(value, list | tuple) else [value]:
            if isinstance(tensor, DTensor):
                after_write_to(op, tensor)


def after_write_to(op: Any, tensor: DTensor) -> None:
    local = storages.without_async(_slot.__get__(tensor))
    if facts.by_address and copies.records_for(local) is not None:
        facts.by_address.pop(copies.address_of(local), None)
    records = copies.records_for(local) if tensor.shape.count(0) == 0 else None
    if records is None or not records.follows(local):
        return
    if not kinds.is_on(kinds.Kind.COPIED_VIEW):
        return kinds.warn(kinds.Kind.COPIED_VIEW, op)
    try:
        with storages.unseen(records is not copies.real):
            records.spread(op, local)
    finally:
        _watch_reads(records)


def address_of_real(value: Any) -> int | None:
    """That of a DTensor's memory, if it is a redistributed copy or has one."""
    local = storages.without_async(_slot.__get__(value)) if isinstance(value, DTensor) else None
    is_followed = local is not None and copies.records_for(local) is copies.real and copies.real.follows(local)
    return copies.address_of(local) if is_followed else None  # type: ignore[arg-type]


def before_write_to(address: int) -> None:
    copies.real.mark_stale(address)
    _watch_reads(copies.real)


def _watch_reads(records: copies.Records) -> None:
    """Whatever uses a DTensor's values asks for its local tensor, bar the loop, which leaves a stale one to torch."""
    if records.stale and not _Seen.stale_copy:
        _Seen.stale_copy = True
        setattr(*storages.LOCAL_TENSOR, _watched_slot())


def _watched_slot() -> property:
    return property(_read_local, _slot.__set__, _slot.__delete__)


@hidden_from_dynamo
def _read_local(tensor: DTensor) -> Any:
    local = _slot.__get__(tensor)
    if type(local) is torch.Tensor and not copies.real.stale:
        return local
    inner = storages.without_async(local)
    records = copies.records_for(inner)
    if records is None or not records.stale or (address := copies.address_of(inner)) not in records.stale:
        return local
    # One rank alone often prints a tensor, and would wait for the others.
    if not is_called_by("__repr__"):
        with storages.unseen(records is not copies.real):
            records.refresh(address)
    return local
