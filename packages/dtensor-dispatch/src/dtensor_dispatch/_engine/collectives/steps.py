"""The tensor ops and collectives that change one placement on one mesh dimension.

They give what stock gives, strides included, by the same collectives on the same groups. Only a maximum or minimum
is sent in another dtype (see `extremes.py`).
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ... import _torch
from ..._core import Opaque, Partial, Placement, Replicate, Shard, StridedShard, chunk, padded_length, shard_runs
from ..._reasons import Reason
from ..._torch import rules
from .. import masks
from ..failures import Unsupported
from ..records import Instruction, Program
from . import extremes

aten: Any = torch.ops.aten


class Axis(NamedTuple):
    """One dimension of a mesh, as this rank sees it."""

    size: int
    rank: int
    group: str
    device_type: str


class Steps:
    """Collects steps, and follows the shape of the local tensor through them."""

    def __init__(self, local_shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.shape, self.dtype = list(local_shape), dtype
        self._instructions: list[Instruction] = []
        self._count = 1  # of values
        self._value: Any = 0  # the number of the tensor, or those of its pieces

    def program(self) -> Program:
        return Program(1, tuple(self._instructions), (self._value,))

    def change(self, source: Placement, target: Placement, axis: Axis, whole: list[int]) -> None:
        """`whole` is the shape of what the ranks along `axis` hold together."""
        match source, target:
            case Opaque(), Replicate() | Shard() | StridedShard() if (mask := masks.mask_in(source)) is not None:
                self._add(masks.ZeroForeignRows(mask))
                self.change(Partial(mask.reduce_op), target, axis, whole)
            case Replicate(), Opaque() if (mask := masks.mask_in(target)) is not None:
                rows = chunk(mask.offset_shape[mask.offset_dim], axis.size, axis.rank)
                self._add(masks.Localise(mask, *rows))
            case Opaque(original=norm), Replicate() | Shard():
                self._reduce_norm(rules.norm_order(norm), target, axis, whole)
            case Replicate(), Opaque(original=norm):
                self.divide(math.pow(axis.size, 1 / rules.norm_order(norm)))
            case Partial(), Shard():
                with self._reducing(source) as reduce_op:
                    self._reduce_scatter(reduce_op, target, axis)
            case Shard(), Shard():
                self._all_to_all(source, target, axis, whole)
            case Replicate(), Partial(reduce_op="sum"):
                self.divide(axis.size)
            case Replicate(), Partial(reduce_op="avg" | "min" | "max"):
                pass
            case (Partial() | Shard(), StridedShard()) | (StridedShard(), Shard()) if (
                not _torch.REDISTRIBUTE_KNOWS_STRIDED_SHARDS
            ):
                raise Unsupported(f"{Reason.NOT_IN_THIS_TORCH}: from {_name(source)} to {_name(target)}")
            case Replicate() | Partial() | Shard() | StridedShard(), Replicate() | Shard() | StridedShard():
                if isinstance(source, Partial):
                    with self._reducing(source) as reduce_op:
                        self._add(_torch.collectives.all_reduce.default, reduce_op, axis.group, is_collective=True)
                elif isinstance(source, Shard | StridedShard):
                    self._gather(source, axis, whole[source.dim])
                if isinstance(target, Shard | StridedShard):
                    self._take_shard(target, axis)
            case _:
                raise Unsupported(f"{Reason.NO_STEPS}: from {_name(source)} to {_name(target)}")

    def divide(self, divisor: float) -> None:
        self._add(aten.div.Scalar, divisor)

    @contextlib.contextmanager
    def _reducing(self, source: Partial) -> Iterator[str]:
        reduce_op, note_use = source.reduce_op.lower(), extremes.Choice.on_use
        if note_use is None or not extremes.may_lose_nan(reduce_op, self.dtype):
            yield reduce_op
            return
        note_use()
        self._add(extremes.ToIntegers(reduce_op))
        yield reduce_op
        self._add(extremes.ToFloats(self.dtype))

    def _reduce_norm(self, order: float, target: Placement, axis: Axis, whole: list[int]) -> None:
        widens = self.dtype in (torch.float16, torch.bfloat16) and _torch.REDUCES_NORMS_IN_FLOAT
        if widens:
            self._add(aten.to.dtype, torch.float32)
        self._add(aten.pow.Tensor_Scalar, order)
        self.change(Partial(), target, axis, whole)
        self._add(aten.pow.Tensor_Scalar, 1.0 / order)
        if widens:
            self._add(aten.to.dtype, self.dtype)

    def _gather(self, placement: Shard | StridedShard, axis: Axis, length: int) -> None:
        dim, padded = placement.dim, self._pad_shard(placement, length, axis)
        self._all_gather(dim, axis)
        if isinstance(placement, Shard):
            self._narrow(dim, 0, length)
        else:
            self._unshuffle(placement, axis, length, padded)
        if _torch.GATHER_ENDS_CONTIGUOUS or isinstance(placement, StridedShard):
            self._contiguous()

    def _all_gather(self, dim: int, axis: Axis) -> None:
        self._contiguous()
        self._add(_torch.collectives.all_gather_into_tensor.default, axis.size, axis.group, is_collective=True)
        self.shape[dim] *= axis.size
        if dim and self.shape[0] == 1 and math.prod(self.shape[1:dim]) == 1:
            self._add(aten.view.default, tuple(self.shape), is_view=_torch.GATHER_STAYS_ASYNC_IN_A_VIEW)
        elif dim:
            self._regroup(axis.size, 0, dim)

    def _unshuffle(self, placement: StridedShard, axis: Axis, length: int, padded: int) -> None:
        """Put the gathered runs of all ranks in the order of the tensor, and drop the padding."""
        lengths: list[int] = []
        places = []
        for rank in range(axis.size):
            runs = shard_runs(placement, length, axis.size, rank)
            places += [(run.start, len(lengths) + i) for i, run in enumerate(runs)]
            lengths += [run.length for run in runs] + [padded - sum(run.length for run in runs)]
        self._rearrange(placement.dim, lengths, [place for _, place in sorted(places)])

    def _reduce_scatter(self, reduce_op: str, target: Shard, axis: Axis) -> None:
        dim, length = target.dim, self.shape[target.dim]
        padded = padded_length(target, length, axis.size)
        self._pad(dim, padded * axis.size)
        self._contiguous()
        if dim:
            self._regroup(axis.size, dim, 0)
        scatter = _torch.collectives.reduce_scatter_tensor.default
        self._add(scatter, reduce_op, axis.size, axis.group, is_collective=True)
        self.shape[dim] = padded
        self._narrow(dim, 0, chunk(length, axis.size, axis.rank).length)

    def _all_to_all(self, source: Shard, target: Shard, axis: Axis, whole: list[int]) -> None:
        old, new = source.dim, target.dim
        padded = padded_length(target, whole[new], axis.size)
        if self.shape[new] != whole[new]:
            raise Unsupported(Reason.ODD_SHARD)
        self._pad_shard(source, whole[old], axis)
        self._pad(new, padded * axis.size)
        if axis.device_type == "cpu":
            # gloo has no all-to-all, so stock gathers everything and keeps its part.
            self._all_gather(old, axis)
            self._add(aten.narrow.default, new, padded * axis.rank, padded)
            self._contiguous()
        else:
            self._contiguous()
            self._add(_torch.shard_dim_alltoall, old, new, axis.group)
            self.shape[old] *= axis.size
        self.shape[new] = padded
        self._narrow(old, 0, whole[old])
        self._narrow(new, 0, chunk(whole[new], axis.size, axis.rank).length)

    def _take_shard(self, placement: Shard | StridedShard, axis: Axis) -> None:
        dim, length = placement.dim, self.shape[placement.dim]
        runs = shard_runs(placement, length, axis.size, axis.rank)
        if isinstance(placement, StridedShard):
            edges = [0, *(edge for run in runs for edge in (run.start, run.start + run.length)), length]
            lengths = [stop - start for start, stop in itertools.pairwise(edges)]
            self._rearrange(dim, lengths, list(range(1, len(lengths), 2)))
        elif length and not runs[0].length:
            self.shape[dim] = 0
            self._add(aten.new_zeros.default, tuple(self.shape))
        else:
            self._narrow(dim, *runs[0])
            self._add(aten.clone.default)

    def _pad_shard(self, placement: Shard | StridedShard, length: int, axis: Axis) -> int:
        """Make this rank's shard as long as the longest, and return that length."""
        padded = padded_length(placement, length, axis.size)
        # torch's planner can lose track of a length. Stock then raises, where padding would pass zeros off as data.
        if isinstance(placement, Shard) and length % axis.size == 0 and self.shape[placement.dim] != padded:
            raise Unsupported(Reason.ODD_SHARD)
        self._pad(placement.dim, padded)
        return padded

    def _pad(self, dim: int, length: int) -> None:
        if length < self.shape[dim]:
            raise Unsupported(Reason.ODD_SHARD)
        if length > self.shape[dim]:
            amounts = [0] * (2 * (len(self.shape) - dim) - 1) + [length - self.shape[dim]]
            self._add(aten.constant_pad_nd.default, tuple(amounts))
            self.shape[dim] = length

    def _narrow(self, dim: int, start: int, length: int) -> None:
        if length != self.shape[dim]:
            self._add(aten.slice.Tensor, dim, start, start + length, is_view=True)
            self.shape[dim] = length

    def _regroup(self, parts: int, cut: int, joined: int) -> None:
        self._add(aten.chunk.default, parts, cut, result_count=parts)
        self._add(aten.cat.default, joined)

    def _rearrange(self, dim: int, lengths: list[int], kept: list[int]) -> None:
        self._add(aten.split_with_sizes.default, tuple(lengths), dim, result_count=len(lengths))
        self._value = tuple(self._value[index] for index in kept)
        self._add(aten.cat.default, dim)
        self.shape[dim] = sum(lengths[index] for index in kept)

    def _contiguous(self) -> None:
        self._add(aten.contiguous.default, unless_contiguous=True)

    def _add(self, op: Any, *arguments: Any, result_count: int | None = None, **kind: bool) -> None:
        """Only an op that returns a list has a `result_count`."""
        filled = (None, *arguments, *_defaults(op)[len(arguments) + 1 :]) if isinstance(op, _torch.Op) else (None,)
        made = tuple(range(self._count, self._count + (result_count or 1)))
        self._instructions.append(Instruction(op, filled, ((0, self._value),), len(made), **kind))
        self._count, self._value = self._count + len(made), made if result_count else made[0]


@functools.cache
def _defaults(op: _torch.Op) -> tuple[Any, ...]:
    return tuple(_torch.arguments_of(op, (), {}).values())


def _name(placement: Placement) -> str:
    return type(getattr(placement, "original", placement)).__name__
