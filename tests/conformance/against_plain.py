"""torch's OpInfo samples as DTensors on gloo ranks, against plain tensors."""

import collections
import functools
import itertools
import logging
import os
import random
import signal
import warnings

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import dtensor_dispatch
from support.lockstep import Lockstep
from support.truth import TooSlow, Verdict, judge, spread

from .harness import is_ordinary, time_limit

SEED = os.environ.get("CONFORMANCE_SEED", "0")


class NoticingChance(TorchDispatchMode):
    """Ranks draw other random numbers than one process does, and get other memory."""

    noticed = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = torch.Tag.nondeterministic_seeded in op.tags and torch.get_rng_state()
        result = op(*args, **(kwargs or {}))
        self.noticed |= before is not False and not torch.equal(before, torch.get_rng_state())
        return result


def variants(info):
    """Each returns its results and its operands, which it may have written to."""

    def backward(args, kwargs):
        leaves = [x.requires_grad_() for x in tree_leaves(args) if takes_gradient(x)]
        results = [r for r in tree_leaves(info.op(*args, **kwargs)) if getattr(r, "requires_grad", False)]
        return torch.autograd.grad(sum(r.abs().sum() if r.is_complex() else r.sum() for r in results), leaves)

    def takes_gradient(x):
        return isinstance(x, torch.Tensor) and getattr(x, "wanted_gradient", False)

    yield "forward", lambda args, kwargs: (info.op(*args, **kwargs), tensors_in(args, kwargs))
    if info.supports_autograd:
        yield "backward", backward
    if info.inplace_variant:
        yield "in place", lambda args, kwargs: (info.inplace_variant(*args, **kwargs), tensors_in(args, kwargs))


def tensors_in(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def arguments_of(sample, copies):
    leaves, tree = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    copies = iter(copies)
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            leaves[place] = next(copies)
            leaves[place].wanted_gradient = leaf.requires_grad
    return tree_unflatten(leaves, tree)


def has_exact_terms(x):
    """Ops on the terms of a huge number round by more than we allow."""
    return x.is_floating_point() and not (x.isfinite() & (x.abs() > 1e4)).any()


def layouts_for(tensors, mesh, count, chance):
    """A layout for each tensor, `count` times over. Every placement of every tensor has its turn before any repeats."""
    choices = [[Replicate(), *map(Shard, range(x.dim())), *[Partial()] * has_exact_terms(x)] for x in tensors]
    turns = [(place, one) for place, each in enumerate(choices) for one in each[1:]]
    chance.shuffle(turns)
    found = {}
    for place, placement in itertools.islice(itertools.cycle(turns), count):
        others = chance.choice(["replicated", "alike", "any"])
        line = [
            placement if i == place or (others == "alike" and placement in each) else
            chance.choice(each) if others == "any" else Replicate()
            for i, each in enumerate(choices)
        ]  # fmt: skip
        lines = [line, *(chance.choice([line, list(map(chance.choice, choices))]) for _ in range(mesh.ndim - 1))]
        chance.shuffle(lines)
        found[tuple(zip(*lines, strict=True))] = None
    return list(found)


def cases(samples):
    """Each with its tensors. The first also comes cut to 4, which is even on two ranks, and leaves a third nothing."""
    found = [(sample, tensors_in(sample.input, sample.args, sample.kwargs)) for sample in samples]
    for sample, tensors in found[:1]:
        if any(size > 4 for x in tensors for size in x.shape) and not sample.kwargs.get("unsafe"):
            found.append((sample, [x[(slice(4),) * x.dim()] for x in tensors]))
    return found


def check_op(info, mesh, lockstep, sample_count, layout_count):
    """Yield a verdict and a description for each call."""
    dtype = next((d for d in (torch.float32, torch.int64, torch.complex64) if info.supports_dtype(d, "cpu")), None)
    if dtype is None:
        return
    chance, needs_grad = (
        random.Random(f"{SEED} {info.full_name} {mesh.shape}"),
        info.supports_autograd and dtype != torch.int64,
    )
    samples = [sample for sample in info.sample_inputs("cpu", dtype, requires_grad=needs_grad) if is_ordinary(sample)]
    chance.shuffle(samples)
    samples.sort(key=lambda sample: tensors_in(sample.input, sample.args, sample.kwargs)[0].numel() < 2)
    for (sample, tensors), (variant, call) in itertools.product(cases(samples[:sample_count]), list(variants(info))):
        try:
            with NoticingChance() as watcher:
                expected = call(*arguments_of(sample, [x.detach().contiguous().clone() for x in tensors]))
        except Exception:
            continue
        values = not watcher.noticed and "empty" not in info.name

        def run(layouts, call=call, sample=sample, tensors=tensors):
            with time_limit():
                spread_out = [spread(x, mesh, *layout) for x, layout in zip(tensors, layouts, strict=True)]
                return call(*arguments_of(sample, spread_out))

        replicated = [(Replicate(),) * mesh.ndim] * len(tensors)
        for layouts in (replicated, *layouts_for(tensors, mesh, layout_count, chance)):
            verdict, seen = judge(lockstep, functools.partial(run, layouts), expected, values)
            shapes = [(*x.shape, "".join(map(str, layout))) for x, layout in zip(tensors, layouts, strict=True)]
            others = [x for x in (*sample.args, *sample.kwargs.items()) if not tensors_in(x)]
            text = f"{info.full_name} {variant} {shapes} {others}: {' '.join(str(seen).split())[:200]}"
            if verdict is Verdict.RAISES and layouts is not replicated:
                dtensor_dispatch.enable(corrections=False)
                if judge(lockstep, functools.partial(run, layouts), expected, values)[0] in (
                    Verdict.RIGHT,
                    Verdict.WRONG,
                ):
                    verdict, text = Verdict.WRONG, f"{text}, and stock does not raise"
                dtensor_dispatch.enable(corrections=True)
            yield verdict, text
            if verdict is Verdict.TOO_SLOW:
                return
            if verdict is Verdict.RAISES and layouts is replicated:  # torch has no rule for it
                break


def check_ops(mesh, choose, sample_count, layout_count):
    """Return the number of calls by verdict, and the descriptions of those that are wrong or strand a rank."""
    from torch.testing._internal.common_methods_invocations import op_db

    def give_up(*_):
        if not lockstep.is_talking:
            raise TooSlow
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)

    warnings.simplefilter("ignore")
    logging.disable()
    signal.signal(signal.SIGVTALRM, give_up)
    dtensor_dispatch.enable(strict=True)
    counts, faults = collections.Counter(), []
    with Lockstep().watching() as lockstep:
        for info in choose(op_db):
            for verdict, text in check_op(info, mesh, lockstep, sample_count, layout_count):
                counts[verdict.name] += 1
                if verdict in (Verdict.WRONG, Verdict.STRANDS):
                    faults.append(f"{verdict.name} {text}")
                    if mesh.get_rank() == 0:
                        print(faults[-1], flush=True)
    return counts, faults
