"""Layers that read one input, and counting what they send."""

import contextlib
import copy
import os
import tempfile
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dtensor_dispatch

from .truth import gathered

WIDTH = 8


def merge(mesh, first_has_compiler=True):
    enable(mesh, first_has_compiler, merge_collectives=True)


def enable(mesh, first_has_compiler, **options):
    """Without one, the first rank takes torch's own path throughout, beside ranks that replay."""
    if first_has_compiler or mesh.get_rank():
        return dtensor_dispatch.enable(strict=True, **options)
    with tempfile.TemporaryDirectory() as empty, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        with mock.patch.dict(os.environ, CXX="no-such-compiler", DTENSOR_DISPATCH_CACHE_DIR=empty):
            assert not dtensor_dispatch.enable(**options)


def sent_so_far(mesh):
    return sum(group._get_sequence_number_for_group() for group in mesh.get_all_groups())


@contextlib.contextmanager
def sending(count, mesh):
    """By the process groups' own count."""
    before = sent_so_far(mesh)
    yield
    assert sent_so_far(mesh) - before == count, f"{sent_so_far(mesh) - before} collectives, not {count}"


def assert_close(got, expected, **tolerances):
    torch.testing.assert_close([gathered(one) for one in got], list(expected), **tolerances)


class Gated(nn.Module):
    """`between` is called with the input, after its first read."""

    def __init__(self, bias=False, width=WIDTH):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(width, width, bias=bias) for _ in range(3))

    def forward(self, x, between=lambda x: None):
        gate = self.gate(x)
        between(x)
        return self.down(F.silu(gate) * self.up(x))


class Pair:
    """A module under torch's styles, and a plain one. With `sequence`, its input and its result are sharded."""

    def __init__(self, mesh, sequence, dtype=torch.float64, **options):
        self.mesh, self.sequence, self.dtype = mesh, sequence, dtype
        self.plain = Gated(**options).to(dtype)
        layout = Shard(1) if sequence else Replicate()
        column, row = ColwiseParallel(input_layouts=layout), RowwiseParallel(output_layouts=layout)
        self.ours = parallelize_module(copy.deepcopy(self.plain), mesh, {"gate": column, "up": column, "down": row})

    def own(self, whole):
        return whole.chunk(self.mesh.size(), 1)[self.mesh.get_local_rank()] if self.sequence else whole

    def check(self, program, collectives, times=4):
        """`program(module, x)` gives tensors with the input's shape. The last run is warm, backward and all."""
        for _ in range(times):
            whole = torch.randn(2, 2 * self.mesh.size(), WIDTH, dtype=self.dtype)
            self.ours.zero_grad(), self.plain.zero_grad()
            with sending(collectives, self.mesh):
                got = [one + 0 for one in program(self.ours, self.own(whole).clone().requires_grad_())]
            expected = map(self.own, program(self.plain, whole.requires_grad_()))
            loose = {"rtol": 0.05, "atol": 0.05} if self.dtype.itemsize == 2 else {}
            assert_close(got, expected, **loose)
            assert_close(*([one.grad for one in side.parameters()] for side in (self.ours, self.plain)), **loose)
