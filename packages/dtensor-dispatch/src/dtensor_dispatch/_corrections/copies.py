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
from .._core import Layout
from .._engine import specs
from .._torch import DTensorSpec, decisions, storages
from .._torch.frames import hidden_from_dynamo
from . import boxes, kinds
from .shares import can_take, cannot_hold, own_share, shared_out_dims, term_for


class Copy:
    """What a local tensor was redistributed to. A real one is not kept alive, since the record must end with it."""

    def __init__(
        self, op: _torch.Op, args: Any, base: Any, source: DTensorSpec, target: DTensorSpec, then: Any
    ) -> None:
        """`then` has the copy and the base: for real tensors, as geometries and with the base's version."""
        self.op, self.base, self.source, self.target = op, base, source, target
        self.made, self.base_then, self.version = then
        self.is_traced = not isinstance(self.made, storages.Geometry)
        self.base_address = address_of(base)
        self.reach = None if self.is_traced else boxes.reach_of(op, args, target)
        self.was_written = False

    @classmethod
    def from_loop(cls, op: _torch.Op, args: Any, base: Any, source: DTensorSpec, layout: Layout, then: Any) -> "Copy":
        made, base_then, version = then
        then = storages.Geometry(*made), storages.Geometry(*base_then), version
        return cls(op, args, base, source, specs.in_layout(source, layout), then)

    def tensors(self, storage: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The copy and the base, in the shapes that they had, whatever has been done to those in place since."""
        if self.is_traced:
            return self.made, self.base_then
        return self.made.over(storage), self.base_then.over(self.base.untyped_storage())

    def is_apart_from(self, other: "Copy") -> bool:
        """Whether no view of this one can show a write to the other, and only what they show is put back."""
        if self.base is not other.base or self.reach is None or other.reach is None:
            return False
        (dim, start, stop), (other_dim, other_start, other_stop) = self.reach, other.reach
        is_apart = dim == other_dim and (stop <= other_start or other_stop <= start)
        return is_apart and self.source.tensor_meta == other.source.tensor_meta and self.overlaps is not None

    def is_twin_of(self, other: "Copy") -> bool:
        return self.base is other.base and (
            (self.source.placements, self.target.placements) == (other.source.placements, other.target.placements)
            if self.is_traced
            else (self.source, self.target) == (other.source, other.target)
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
        # Each with a weak reference to its storage. _engine/ops/corrections.pxi adds the arguments of `from_loop`.
        self.copies: dict[int, tuple[Copy | tuple[Any, ...], Any]] = {}
        self.copies_of: dict[int, set[int]] = {}
        self.stale: set[int] = set()

    def add(self, copy: Copy, made: torch.Tensor) -> None:
        address = address_of(made)
        storage = weakref.ref(made.untyped_storage(), functools.partial(self._drop, address, copy.base_address))
        self.copies[address] = copy, storage
        self.copies_of.setdefault(copy.base_address, set()).add(address)

    @hidden_from_dynamo
    def _drop(self, address: int, base_address: int, _: object) -> None:
        self.copies.pop(address, None)
        self.stale.discard(address)
        others = self.copies_of.get(base_address, set())
        others.discard(address)
        if not others:
            self.copies_of.pop(base_address, None)

    def _at(self, address: int) -> tuple[Copy, Any] | None:
        """A copy and its storage, unless that has been freed."""
        copy, reference = self.copies.get(address, ((), lambda: None))
        if (storage := reference()) is None:
            return None
        if not isinstance(copy, Copy):
            copy = Copy.from_loop(*copy)
            self.copies[address] = copy, reference
        return copy, storage

    def written_copy_of(self, base: Any, source: DTensorSpec, target: DTensorSpec) -> Any:
        """For a tracer: a current copy in this layout, which a write has gone through."""
        for copy, _ in filter(None, map(self._at, sorted(self.copies_of.get(address_of(base), set()) - self.stale))):
            if copy.was_written and copy.base is base and (copy.source, copy.target) == (source, target):
                return copy.made
        return None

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
        if (found := self._at(address)) is None:
            return
        copy, storage = found
        if copy.base_address in self.stale:
            self.refresh(copy.base_address)
        made, base = copy.tensors(storage)
        made.copy_(decisions.moved_local(base, copy.source, copy.target))
        if not copy.is_traced:
            copy.version = storages.version_of(copy.base)
        self.stale.discard(address)
        kinds.note(kinds.Kind.COPIED_VIEW, copy.op)

    def spread(self, op: _torch.Op, written: torch.Tensor, current: Any = ()) -> None:
        """Pass on a write to this memory. The copies at the addresses `current` have it already."""
        address = address_of(written)
        self.mark_stale(address, current)
        if (found := self._at(address)) is None:
            return
        copy, storage = found
        made, base = copy.tensors(storage)
        box = () if copy.is_traced else boxes.within(boxes.box_around(written, made), copy.reach)
        if not can_take(copy.source, copy.target):
            self.stale.add(address)  # which takes the write back
            raise cannot_hold(op, copy.source)
        if copy.overlaps is not None and copy.version != storages.version_of(copy.base):
            raise RuntimeError(
                f"{op} wrote to a redistributed view, whose base has since been changed through to_local(). The write "
                "has not reached the base, where it would put older values back. Take the view again after the change."
            )
        _put_back(copy, made, base, box)
        copy.was_written = True
        self.spread(op, base, self._pass_to_twins(address, copy, made, box))
        kinds.note(kinds.Kind.COPIED_VIEW, op)

    def are_related(self, left: int, right: int) -> bool:
        """Whether the memory at two addresses would be one on plain tensors, so that a write to one may show."""
        one, other = self._at(left), self._at(right)
        is_apart = left == right or (one and other and one[0].is_apart_from(other[0]))
        return not is_apart and self._root_of(left) == self._root_of(right)

    def _root_of(self, address: int) -> int:
        return self._root_of(found[0].base_address) if (found := self._at(address)) else address

    def _pass_to_twins(self, written: int, copy: Copy, made: torch.Tensor, box: boxes.Box) -> list[int]:
        """Copies that were made alike, as for `x[:2]` and `x[1:]`, stay current without communication."""
        current = [written]
        for address in self.copies_of[copy.base_address] - self.stale - {written}:
            twin, storage = self._at(address) or (None, None)
            if twin and twin.is_apart_from(copy):
                current.append(address)
            elif twin and twin.is_twin_of(copy):
                twin.tensors(storage)[0][box].copy_(made[box])
                self.mark_stale(address)
                current.append(address)
        return current


def _put_back(copy: Copy, made: torch.Tensor, base: torch.Tensor, box: boxes.Box) -> None:
    if copy.overlaps is None:
        return _assign(base, term_for(copy.source, made, copy.target))
    dims = shared_out_dims(copy.target, copy.source)
    for source, target in boxes.pieces(box, copy.overlaps):
        _assign(base[target], own_share(made[source], copy.source, dims))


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
