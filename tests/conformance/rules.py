"""Checking a decision by running the op on each rank's operands in one process, and putting the results together.

That is much quicker than a call on real ranks, and so reaches many more arguments. It leaves out what a rule
alone does not settle: handlers, masks, and arguments that are rewritten for each rank.
"""

import collections
import functools
import logging
import random
import signal
import time
import warnings

import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves, tree_map_only

import dtensor_dispatch
from dtensor_dispatch._corrections.decisions import Decision
from dtensor_dispatch._torch import decisions, rules
from support.truth import difference, folded_spec, is_finite, term_of

from .aten_calls import calls_of, copied, variations
from .harness import TooSlow, time_limit
from .layouts import NORM, SEED, every_line

SECONDS_PER_CALL = 0.08  # on average, since torch plans an op with no rule by tracing its decomposition in every layout
REDUCE = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin, "product": torch.prod}
_checked = set()  # many OpInfos make the same ATen calls


class NotCheckable(Exception):
    pass


@functools.cache
def set_up():
    from torch.testing._internal.common_methods_invocations import op_db

    def give_up(*_):
        raise TooSlow

    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    signal.signal(signal.SIGVTALRM, give_up)
    dist.init_process_group("fake", rank=0, world_size=6, store=FakeStore())
    world = dist.init_device_mesh("cpu", (2, 3), mesh_dim_names=("two", "three"))
    meshes = [world["two"], world["three"], dist.init_device_mesh("cpu", (6,))]  # six leave most samples a rank empty
    return {info.full_name: info for info in op_db}, meshes


def op_names():
    return list(set_up()[0])


def pieces(tensor, given, used, count):
    """What each rank's local op gets."""
    if type(used) is Shard:
        longest = -(-tensor.size(used.dim) // count)
        cuts = [min(longest * rank, tensor.size(used.dim)) for rank in range(1, count)]
        return copied(list(tensor.tensor_split(cuts, used.dim)))
    if type(used) is _StridedShard:
        cut = Shard(used.dim)
        parts = [pieces(part, cut, cut, count) for part in pieces(tensor, cut, cut, used.split_factor)]
        return [torch.cat(own, used.dim) for own in zip(*parts, strict=True)]
    if used.is_partial() and repr(used) == repr(given):
        return [term_of(tensor, used, rank, count) for rank in range(count)]
    if type(used) not in (Partial, Replicate) or used.is_partial("product"):
        raise NotCheckable
    return [tensor / count if used.is_partial("sum") else tensor.clone() for _ in range(count)]


def put_together(results, placement, like):
    """The wholes that the ranks would gather."""
    if type(placement) in (Shard, _StridedShard):
        if [x.shape for x in results] != [x.shape for x in pieces(like, placement, placement, len(results))]:
            return [None]
        places = torch.arange(like.size(placement.dim)).view(*[1] * placement.dim, -1)
        order = torch.cat(pieces(places, placement, placement, len(results)), placement.dim).flatten().argsort()
        return [torch.cat(results, placement.dim)[(slice(None),) * placement.dim + (order,)]]
    if placement.is_replicate():
        return results
    if type(placement) not in (Partial, type(NORM)):
        raise NotCheckable
    try:
        terms = torch.stack(results)
        if type(placement) is not Partial:
            return [torch.linalg.vector_norm(terms, rules.norm_order(placement), 0)]
        summable = terms.to(torch.complex64) if terms.dtype is torch.complex32 else terms
        return [REDUCE[placement.reduce_op](summable, 0).to(terms.dtype)]
    except RuntimeError:  # the shapes differ, or the dtype has no such reduction
        return [None]


def results_of(op, args, kwargs):
    result = op(*args, **kwargs)
    return tree_leaves(args[0] if result is None and op._schema.is_mutable else result)


def fault_in(decision, args, kwargs, expected):
    """In words, or None."""
    count, tensors = decision.mesh.size(), [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
    specs = zip(tensors, decision.given, decision.used, strict=True)
    operands = [pieces(x, *given.placements, *used.placements, count) for x, given, used in specs]
    by_rank, errors = [], []
    for own in map(iter, zip(*operands, strict=True)):
        try:
            own_args = tree_map_only(torch.Tensor, lambda _, own=own: next(own), args)
            by_rank.append(results_of(decision.op, own_args, copied(kwargs)))
        except Exception as error:
            errors.append(error)
    if errors:
        return f"only some ranks raise {errors[0]!r}" if by_rank else None
    for wanted, spec, *results in zip(expected, tree_leaves(decision.sharding.output_spec), *by_rank, strict=False):
        if spec is not None and isinstance(wanted, torch.Tensor):
            for whole in put_together(results, *spec.placements, wanted):
                if text := difference(whole, wanted):
                    return text
    return None


def check_call(op, args, kwargs, mesh):
    """Yield, for each decision that can be checked, its fault or None."""
    tensors, inferred, seen = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)], [], set()
    try:
        expected = results_of(op, *copied((args, kwargs)))
        lines = every_line(tensors) if is_finite(expected) else every_line(tensors, partials=())
    except Exception:
        return

    def infer(stock, schema):
        if schema.op is not op:
            return stock(schema)
        inferred[:] = inferred or [stock(schema)]
        return inferred[0]

    propagator = rules.private_propagator(infer, lambda stock, schema: stock(schema))
    for line in lines:
        specs = (
            folded_spec(mesh, (at,), TensorMeta(x.shape, x.stride(), x.dtype))
            for x, at in zip(tensors, line, strict=True)
        )
        schema = rules.op_schema(op, tree_map_only(torch.Tensor, lambda _, specs=specs: next(specs), args), kwargs)
        try:
            with time_limit():
                decision = Decision(schema, propagator.propagate_op_sharding_non_cached(schema))
        except NotImplementedError:
            return
        except Exception:
            continue
        if hasattr(decision.sharding, "remedy") or decision.sharding.use_val_from_redistribute_schema:
            continue
        used, results = ([str(*spec.placements) for spec in each] for each in (decision.used, decision.results))
        if (key := repr((used, results, [one.is_partial() and repr(one) for one in line]))) in seen or len(used) != len(
            line
        ):
            continue
        seen.add(key)
        try:
            text = fault_in(decision, args, kwargs, expected)
        except NotCheckable:
            continue
        shown = tree_map_only(torch.Tensor, lambda x: f"{x.dtype} {list(x.shape)}", (args, kwargs))
        yield text and f"{op} {shown} on {mesh.size()}, {list(map(str, line))} as {used} to {results}: {text}"


def check_op(name, call_count, corrections):
    """Return the faults, and how many decisions were checked."""
    infos, meshes = set_up()
    dtensor_dispatch.enable(strict=True, corrections=corrections)
    chance, faults, counts = random.Random(f"{SEED} {name}"), [], collections.Counter()
    for op, calls in calls_of(infos[name]).items():
        if op in decisions.handlers:
            continue
        fresh = [sort for sort in calls if (op, sort) not in _checked]
        deadline = time.process_time() + call_count * SECONDS_PER_CALL
        for sort in chance.sample(fresh, min(len(fresh), call_count)):
            _checked.add((op, sort))
            try:
                for call in (calls[sort], *variations(op, *calls[sort])):
                    for text in check_call(op, *call, chance.choice(meshes)):
                        counts["decisions"] += 1
                        faults += [" ".join(text.split())[:500]] if text else []
                        if time.process_time() > deadline:
                            raise TooSlow
            except TooSlow:
                counts["ops cut short"] += 1
                break
    return faults, counts
