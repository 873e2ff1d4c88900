"""Holding a call on DTensors against the same call on plain tensors, on real ranks."""

import enum
import functools

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.utils._pytree import tree_leaves

from support.lockstep import Stranded


class TooSlow(BaseException):
    pass


class Verdict(enum.IntEnum):
    """That of a call is the last that any rank came to."""

    RIGHT = 0
    RAISES = 1  # on every rank
    RAISES_ON_SOME = 2  # which strands the others
    WRONG = 3
    STRANDS = 4  # a rank waits in a collective
    TOO_SLOW = 5


def term_of(value, placement, index, count):
    """One rank's term of a partial value. The terms differ between ranks, and only those of a norm round."""
    is_elsewhere = torch.arange(1, value.numel() + 1).view(value.shape) % count != index
    if value.dtype is torch.bool:  # some are settled by one rank, and the rest by all
        is_silent = is_elsewhere & (torch.arange(value.numel()).view(value.shape) % 3 > 0)
        return value & ~is_silent if placement.is_partial("sum") else value | is_silent
    if hasattr(placement, "norm_type"):
        return value * torch.where(is_elsewhere, (0.36 / (count - 1)) ** 0.5, 0.8).to(value.dtype)
    if placement.is_partial("product"):
        return torch.full_like(value, -2 if index == 1 else 1) if index else value / -2
    if placement.is_partial("sum"):
        return torch.where(value.isfinite(), value * (2, -1, 0)[min(index, 2)], value if index == 0 else 0)
    if placement.is_partial("avg"):
        return torch.where(value.isfinite(), value * (2, 0, 1)[min(index, 2)], value)
    return torch.where(is_elsewhere, value + (-1 if placement.is_partial("max") else 1), value)


def spread(tensor, mesh, *placements):
    """`tensor` as a DTensor."""
    whole = [Replicate() if placement.is_partial() else placement for placement in placements]
    local = distribute_tensor(tensor.detach().contiguous().clone(), mesh, whole, src_data_rank=None).to_local()
    for placement, index, count in zip(placements, mesh.get_coordinate(), mesh.shape, strict=True):
        local = term_of(local, placement, index, count) if placement.is_partial() else local
    stride = torch.empty(tensor.shape, device="meta").stride()
    result = DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=stride)
    is_reordered = hasattr(placements[0], "split_factor") and placements[-1] == Shard(placements[0].dim)  # as by FSDP2
    if any(hasattr(one, "split_factor") for one in placements) and not is_reordered:
        result._spec = folded_spec(mesh, placements, result._spec.tensor_meta)
    return result


def folded_spec(mesh, placements, meta):
    """Its strided shards are those of a view, and stand for no order of the mesh's dimensions."""
    if not any(hasattr(one, "split_factor") for one in placements):
        return DTensorSpec(mesh, tuple(placements), meta)
    return DTensorSpec(mesh, tuple(placements), meta, use_strided_shard_as_shard_order=False)


def is_finite(values):
    """Else the terms of a partial result may be infinities of both signs, or overflow as they are added."""
    return all((x * 4).isfinite().all() for x in tree_leaves(values) if isinstance(x, torch.Tensor))


def gathered(value):
    return value.detach().full_tensor() if isinstance(value, DTensor) else value


def difference(got, expected, values=True):
    """In words, or None. Every rank gathers all of `got`, whatever it finds."""
    got, expected = tree_leaves(got), tree_leaves(expected)
    wholes = list(map(gathered, got))
    if len(got) != len(expected):
        return f"{len(got)} results, not {len(expected)}"
    for place, (one, whole, wanted) in enumerate(zip(got, wholes, expected, strict=True)):
        if isinstance(one, torch.Tensor) and isinstance(wanted, torch.Tensor):
            if {(one.shape, one.dtype), (whole.shape, whole.dtype)} != {(wanted.shape, wanted.dtype)}:
                return f"result {place} is {one.shape} {one.dtype}, gathers to {whole.shape} {whole.dtype}"
        elif not isinstance(wanted, bool | int | float | complex):
            if (one is None) != (wanted is None):
                return f"result {place} is {type(one)}, not {type(wanted)}"
            continue
        try:
            if values:
                torch.testing.assert_close(whole, wanted, rtol=2e-3, atol=2e-3, equal_nan=True, check_device=False)
        except (AssertionError, TypeError):
            return f"result {place} is {whole}, not {wanted}"
    return None


def judge(lockstep, call, expected, values=True):
    """The verdict, on which all ranks agree, and what this rank saw."""
    verdict, seen = _attempt(lockstep, call)
    if verdict is Verdict.RIGHT:  # so far, and no rank has left, so the results can be gathered
        verdict, seen = _attempt(lockstep, functools.partial(difference, seen, expected, values))
    if verdict is Verdict.RIGHT and any(differs for [differs] in lockstep.share(seen is not None)):
        return Verdict.WRONG, seen
    return Verdict.STRANDS if verdict is Verdict.RAISES_ON_SOME else verdict, seen


def _attempt(lockstep, call):
    """Whether all ranks returned or all raised, and this rank's result or error."""
    try:
        verdict, seen = Verdict.RIGHT, call()
    except Stranded:
        verdict, seen = Verdict.STRANDS, None
    except TooSlow:
        verdict, seen = Verdict.TOO_SLOW, None
    except Exception as error:
        if "gloo" in str(error):  # the group is lost, and every later call would raise
            raise
        verdict, seen = Verdict.RAISES, repr(error)
    if not lockstep.finish():
        verdict = max(verdict, Verdict.STRANDS)
    verdicts = {Verdict(one) for [one] in lockstep.share(verdict)}
    agreed = Verdict.RAISES_ON_SOME if verdicts == {Verdict.RIGHT, Verdict.RAISES} else max(verdicts)
    return agreed, None if verdict is Verdict.RIGHT is not agreed else seen
