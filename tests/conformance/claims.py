"""Whether the calls that corrections change need it: on two real ranks, stock must be wrong for some values."""

import functools
import logging
import warnings

import torch
from torch.utils._pytree import tree_leaves

from support.lockstep import Lockstep
from support.ranks import on_ranks
from support.truth import Verdict, judge, spread

from .harness import all_ops, arguments_of, placement_for, samples_of, variants


def is_needed(claim, mesh, lockstep):
    info = all_ops()[claim.index]
    sample, call = samples_of(info)[claim.sample], dict(variants(info))[claim.variant]

    def run(convert):
        args, kwargs = arguments_of(sample, convert)
        return call(args, kwargs), [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]

    try:
        expected = run(lambda x: x.detach().contiguous().clone())
    except Exception:
        expected = None
    on_stock = functools.partial(run, lambda x: spread(x, mesh, placement_for(x, claim.layout)))
    return judge(lockstep, on_stock, expected)[0] is not Verdict.RIGHT


@on_ranks(2, timeout=3600)
def assert_needed(mesh, claims):
    warnings.simplefilter("ignore")
    logging.disable()
    with Lockstep().watching() as lockstep:
        needless = [claim.text[:600] for claim in claims if not is_needed(claim, mesh, lockstep)]
    if mesh.get_rank() == 0:
        print(f"corrections changed {len(claims)} calls")
    assert not needless, "\n".join(["stock is right on these calls, which a correction changes:", *needless])
