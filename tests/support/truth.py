"""Holding a call on DTensors against the same call on plain tensors, on real ranks."""

import enum
import warnings

import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.utils._pytree import tree_leaves

import dtensor_dispatch
from dtensor_dispatch._corrections import kinds
from support.lockstep import Stranded


class TooSlow(BaseException):
    pass


class Verdict(enum.IntEnum):
    """That of a call is the last that any rank came to."""

    RIGHT = 0
    RAISES = 1  # on every rank
    WRONG = 2
    WARNS = 3
    STRANDS = 4  # a rank waits in a collective, or some raise and others go on
    TOO_SLOW = 5


def spread(tensor, mesh, *placements):
    """`tensor` as a DTensor. The terms of a partial one differ between ranks, and reduce without rounding."""
    whole = [Replicate() if placement.is_partial() else placement for placement in placements]
    local = distribute_tensor(tensor.detach().contiguous().clone(), mesh, whole, src_data_rank=None).to_local()
    for placement, index in zip(placements, mesh.get_coordinate(), strict=True):
        if placement.is_partial("sum"):
            local = torch.where(local.isfinite(), local * (2, -1, 0)[min(index, 2)], local if index == 0 else 0)
        elif placement.is_partial("max"):
            local = local - (index != 1)
    stride = torch.empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=stride)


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
                return f"result {place} is {one.shape} {one.dtype}, gathers to {whole.shape}, not {wanted.shape}"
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
    verdict, seen = Verdict.RIGHT, None
    kinds.forget()  # or only the first call from each line would warn
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if seen := difference(call(), expected, values):
                verdict = Verdict.WRONG
        except Stranded:
            verdict = Verdict.STRANDS
        except TooSlow:
            verdict = Verdict.TOO_SLOW
        except Exception as error:
            if "gloo" in str(error):  # the group is lost, and every later call would raise
                raise
            verdict, seen = Verdict.RAISES, repr(error)
    has_warned = any(issubclass(one.category, dtensor_dispatch.WrongResultWarning) for one in caught)
    kept_in_step = lockstep.finish()
    verdicts, warned = zip(*lockstep.share(verdict, has_warned), strict=True)
    if Verdict.TOO_SLOW in verdicts:
        return Verdict.TOO_SLOW, seen
    if not kept_in_step:
        return Verdict.STRANDS, seen
    if any(warned):
        return Verdict.WARNS, seen
    return Verdict.STRANDS if 0 < verdicts.count(Verdict.RAISES) < len(verdicts) else Verdict(max(verdicts)), seen
