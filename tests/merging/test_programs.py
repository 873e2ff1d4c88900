"""Random programs of layers that share inputs, on ranks that differ in what they have cached and freed."""

import copy
import functools
import gc
import os
import random

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import dtensor_dispatch
from support.lockstep import Lockstep
from support.merging import WIDTH, assert_close, merge
from support.ranks import on_ranks

PROGRAMS = 25 * int(os.environ.get("SHAPE_ROUNDS", "1"))
COLUMNS = 4


def run(layers, x, seed):
    """Every value is the input, or a result of the row layer, and so has the input's layout."""

    def block(chosen, x):
        return layers[-1](functools.reduce(torch.mul, [layers[number](x).tanh() for number in chosen]))

    chance, values = random.Random(seed), [x]
    for _ in range(chance.randint(2, 6)):
        chosen, given = chance.choices(range(COLUMNS), k=chance.randint(1, 3)), chance.choice(values)
        match chance.choice(["plain", "plain", "checkpoint", "unused", "no grad", "write", "two inputs"]):
            case "checkpoint":
                values.append(checkpoint(block, chosen, given, use_reentrant=False) * 1)
            case "unused":
                layers[chosen[0]](given)
            case "no grad":
                with torch.no_grad():
                    constant = block(chosen, given) * 1
                values.append(constant * given)
            case "write":
                layers[chosen[0]](given := given * 1)
                values.append(block(chosen, given.mul_(2)) * 1)
            case "two inputs":
                values.append(layers[-1](layers[0](given) * layers[1](values[-1]) * layers[2](given)) * 1)
            case _:
                values.append(block(chosen, given) + given)
    layers.zero_grad()
    loss = sum(value.sin().sum() for value in [values[-1], chance.choice(values)])
    for _ in range(chance.randint(1, 2)):
        loss.backward(retain_graph=True)
    return values[-1].detach(), x.grad


@pytest.mark.parametrize("has_compiler", [True, False])
@on_ranks(2)
def test_ranks_stay_in_step_and_give_the_plain_answer(mesh, has_compiler):
    merge(mesh, has_compiler)
    with Lockstep().watching() as lockstep:
        for seed in range(PROGRAMS):
            layout = (Replicate(), Shard(1))[seed % 2]
            plain = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=number % 2) for number in range(COLUMNS + 1)).double()
            plain[seed % COLUMNS].requires_grad_(False)
            plan = dict.fromkeys(map(str, range(COLUMNS)), ColwiseParallel(input_layouts=layout))
            ours = parallelize_module(copy.deepcopy(plain), mesh, plan | {"4": RowwiseParallel(output_layouts=layout)})
            ours[seed % COLUMNS].requires_grad_(False)
            if mesh.get_rank() and seed % 3 == 0:
                dtensor_dispatch.clear_cache(), gc.collect()

            def own(whole, layout=layout):
                return whole.chunk(2, 1)[mesh.get_rank()] if layout.is_shard() else whole

            x = torch.randn(2, 4, WIDTH, dtype=torch.float64)
            got = run(ours, own(x).clone().requires_grad_(), seed)
            assert_close(got, map(own, run(plain, x.requires_grad_(), seed)))
            assert_close(*([one.grad for one in side.parameters()] for side in (ours, plain)))
            assert lockstep.finish(), seed
