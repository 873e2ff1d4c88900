"""Maxima and minima across ranks."""

import itertools

import torch
from torch.distributed.tensor import DTensor, Partial

import dtensor_dispatch
from support.dtensors import collectives, replayed
from support.ranks import on_ranks
from support.truth import spread
from support.values import ROWS, WHOLE, grid

DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


def every_pair(dtype):
    limits = torch.finfo(dtype)
    sizes = torch.tensor([0, limits.tiny * limits.eps, 1.5, limits.max, torch.inf, torch.nan], dtype=dtype)
    return torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).t().contiguous()


@on_ranks(2)
def test_every_pair_of_special_values_reduces_as_on_one_rank(mesh):
    dtensor_dispatch.enable(strict=True)
    for dtype, name, target in itertools.product(DTYPES, ("max", "min"), (WHOLE, ROWS)):
        terms = every_pair(dtype)[:, 1:]  # an odd number
        partial = DTensor.from_local(terms[mesh.get_rank()], mesh, [Partial(name)])
        for is_async in (False, True):
            with collectives() as issued, replayed(misses=None):
                reduced = partial.redistribute(placements=[target], async_op=is_async)
            assert len(issued) == 1
            expected = getattr(terms, f"a{name}")(0)
            torch.testing.assert_close(reduced.full_tensor(), expected, rtol=0, atol=0, equal_nan=True)


@on_ranks((3,), (2, 2))
def test_clipping_sees_a_nan_on_any_rank(mesh):
    dtensor_dispatch.enable(strict=True)
    weight = torch.nn.Parameter(spread(grid(12), mesh, *[ROWS] * mesh.ndim))
    for place in range(0, 12, 3):
        weight.grad = spread(grid(12).index_fill(0, torch.tensor(place), torch.nan), mesh, *weight.placements)
        assert torch.nn.utils.clip_grad_norm_(weight, 1.0, torch.inf).full_tensor().isnan()
