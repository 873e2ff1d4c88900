"""A view that had to be redistributed, such as `x[1:]` of sharded rows, is really a view of a copy of its base.

The records here keep the two alike. They belong to the memory of local tensors, so they hold for every alias of either
side, whether or not autograd knows it for one. A write to the copy goes back to the base at once. A write to the base
only marks the copy as stale, and it is made again when it is next read: which copies are still alive differs between
ranks, so that must not decide a collective.
"""

import functools
import weakref
from typing import Any

import torch

from .. import _torch
from .._torch import DTensorSpec, decisions, storages
from .._torch.frames import hidden_from_dynamo
from . import boxes, kinds
from .shares import can_share_out, own_share, shared_out_dims, term_for, warn_of_lost_write


class Copy:
    """What a local tensor was redistributed to. A real one is not kept alive, since the record must end with it."""

    def __init__(
        self, op: _torch.Op, args: Any, base: Any, source: DTensorSpec, made: Any, target: DTensorSpec
    ) -> None:
        self.op, self.base, self.source, self.target = op, base, source, target
        self.is_traced = type(made) not in storages.PLAIN
        self.address, self.base_address = address_of(made), address_of(base)
        self.reach = None if self.is_traced else boxes.reach_of(op, args, target)
        if self.is_traced:
            self.made: Any = made
            self.base_then: Any = base
        else:
            self.made, self.base_then = storages.geometry_of(made), storages.geometry_of(base)
            self._bits = base.is_conj(), base.is_neg()
            self.version = storages.version_of(base)

    def tensors(self, storage: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The copy and the base, in the shapes that they had, whatever has been done to those in place since."""
        if self.is_traced:
            return self.made, self.base_then
        return self.made.over(storage), storages.with_bits(
            self.base_then.over(self.base.untyped_storage()), *self._bits
        )

    def is_apart_from(self, other: "Copy") -> bool:
        """Whether no view of this one can show a write to the other, and only what they show is put back."""
        if self.base is not other.base or self.reach is None or other.reach is None:
            return False
        (dim, start, stop), (other_dim, other_start, other_stop) = self.reach, other.reach
        is_apart = dim == other_dim and (stop <= other_start or other_stop <= start)
        return is_apart and self.base_then == other.base_then and self.overlaps is not None

    def is_twin_of(self, other: "Copy") -> bool:
        return self.base is other.base and (
            (self.source.placements, self.target.placements) == (other.source.placements, other.target.placements)
            if self.is_traced
            else (self.source, self.target, self.made) == (other.source, other.target, other.made)
        )

    @functools.cached_property
    def overlaps(self) -> boxes.Overlaps | None:
        is_simple = not self.is_traced and all(
            has == needs or not has.is_partial()
            for has, needs in zip(self.target.placements, self.source.placements, strict=True)
        )
        return boxes.overlaps(self.target, self.source) if is_simple else None


class Records:
    """Those of real tensors, or of one tracer's. All are by the address of a storage."""

    def __init__(self) -> None:
        self.copies: dict[int, tuple[Copy, Any]] = {}  # each with a weak reference to its storage
        self.copies_of: dict[int, set[int]] = {}
        self.stale: set[int] = set()

    def add(self, copy: Copy, made: torch.Tensor) -> None:
        storage = weakref.ref(made.untyped_storage(), functools.partial(self._drop, copy))
        self.copies[copy.address] = copy, storage
        self.copies_of.setdefault(copy.base_address, set()).add(copy.address)

    @hidden_from_dynamo
    def _drop(self, copy: Copy, _: object) -> None:
        self.copies.pop(copy.address, None)
        self.stale.discard(copy.address)
        others = self.copies_of.get(copy.base_address, set())
        others.discard(copy.address)
        if not others:
            self.copies_of.pop(copy.base_address, None)

    def clear(self) -> None:
        """In place, since the loop holds these."""
        for table in (self.copies, self.copies_of, self.stale):
            table.clear()

    def follows(self, local: torch.Tensor) -> bool:
        return bool(self.copies) and ((address := address_of(local)) in self.copies or address in self.copies_of)

    def mark_stale(self, base_address: int, but: Any = ()) -> None:
        for address in self.copies_of.get(base_address, set()).difference(but):
            if address in self.copies and address not in self.stale:
                self.stale.add(address)
                self.mark_stale(address)

    def refresh(self, address: int) -> None:
        """Make a stale copy again, in the memory that its views have."""
        copy, storage = self.copies[address]
        if copy.base_address in self.stale:
            self.refresh(copy.base_address)
        made, base = copy.tensors(storage())
        made.copy_(decisions.moved_local(base, copy.source, copy.target))
        if not copy.is_traced:
            copy.version = storages.version_of(copy.base)
        self.stale.discard(address)
        kinds.note(kinds.Kind.COPIED_VIEW, copy.op)

    def spread(self, op: _torch.Op, written: torch.Tensor, current: Any = ()) -> None:
        """Pass on a write to this memory. The copies at the addresses `current` have it already."""
        address = address_of(written)
        self.mark_stale(address, current)
        if address not in self.copies:
            return
        copy, storage = self.copies[address]
        made, base = copy.tensors(storage())
        box = () if copy.is_traced else boxes.within(boxes.box_around(written, made), copy.reach)
        if not all(can_share_out(copy.source.placements[dim]) for dim in shared_out_dims(copy.target, copy.source)):
            return warn_of_lost_write(op, kinds.Kind.COPIED_VIEW)
        is_put_back = _put_back(copy, made, base, box)
        twins = self._pass_to_twins(copy, made, box)
        self.spread(op, base, twins)
        kinds.note(kinds.Kind.COPIED_VIEW, op) if is_put_back else warn_of_lost_write(op, kinds.Kind.COPIED_VIEW)

    def _pass_to_twins(self, copy: Copy, made: torch.Tensor, box: boxes.Box) -> list[int]:
        """Copies that were made alike, as for `x[:2]` and `x[2:]`, stay current without communication."""
        current = [copy.address]
        for address in self.copies_of[copy.base_address] - self.stale - {copy.address}:
            twin, reference = self.copies.get(address, (None, lambda: None))
            if twin and twin.is_apart_from(copy):
                current.append(address)
            elif twin and twin.is_twin_of(copy) and (storage := reference()) is not None:
                twin.tensors(storage)[0][box].copy_(made[box])
                self.mark_stale(address)
                current.append(address)
        return current


def _put_back(copy: Copy, made: torch.Tensor, base: torch.Tensor, box: boxes.Box) -> bool:
    if copy.overlaps is None:
        _assign(base, term_for(copy.source, made, copy.target))
        return True
    if copy.version != storages.version_of(copy.base):  # older values would replace a write to the local tensor
        return False
    dims = shared_out_dims(copy.target, copy.source)
    for source, target in boxes.pieces(box, copy.overlaps):
        _assign(base[target], own_share(made[source], copy.source, dims))
    return True


def _assign(target: torch.Tensor, value: torch.Tensor) -> None:
    """`copy_` refuses an expanded target."""
    once = tuple(slice(1 if type(stride) is int and stride == 0 else None) for stride in target.stride())
    target[once].copy_(value[once]) if slice(1) in once else target.copy_(value)


def address_of(tensor: torch.Tensor) -> int:
    return storages.address_of(tensor.untyped_storage())


real = Records()


def records_for(local: Any) -> Records | None:
    """None for a tensor whose memory we cannot follow. A tracer's records end with it."""
    if type(local) in storages.PLAIN:
        return real if local.layout is torch.strided else None
    tracer = storages.tracer_of(local)
    return tracer and (vars(tracer).get(__name__) or vars(tracer).setdefault(__name__, Records()))  # type: ignore[no-any-return]
