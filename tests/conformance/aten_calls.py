"""The ATen calls that an op's OpInfo samples make on plain tensors, as varied as can be found."""

import contextlib
import itertools
import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .harness import LARGEST, is_ordinary
from .shortcuts import sample_inputs

MOST_SAMPLES = 120
ADDING_A_DIM = ("stack", "unsqueeze", "select_backward", "diag_embed")
NEEDING_SORTED_VALUES = ("aten::bucketize", "aten::searchsorted")


def copied(values):
    return tree_map_only(torch.Tensor, lambda x: x.detach().resolve_conj().resolve_neg().contiguous().clone(), values)


def sort_of(args, kwargs):
    """What a rule might tell calls apart by: small numbers, signs, and which sizes are 0, 1 or the same."""
    sizes = {0: 0, 1: 1}

    def describe(value):
        if isinstance(value, torch.Tensor):
            return value.dtype, *(sizes.setdefault(size, len(sizes)) for size in value.shape)
        if isinstance(value, int | float) and math.isfinite(value) and value not in range(-5, 6):
            return value > 0
        return value

    return repr(tree_map(describe, (args, kwargs)))


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        is_random = torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name()
        if tensors and not is_random and all(x.layout is torch.strided and x.numel() <= LARGEST for x in tensors):
            self.calls.setdefault(op, {}).setdefault(sort_of(args, kwargs), copied((args, kwargs or {})))
        return op(*args, **(kwargs or {}))


def calls_of(info):
    """By op and then by sort, the arguments of a call: forward, backward or in place."""
    recording = Recording()
    for dtype in (torch.float32, torch.int64, torch.bool):
        if not info.supports_dtype(dtype, "cpu"):
            continue
        samples = sample_inputs(info, dtype, info.supports_autograd and dtype.is_floating_point)
        for sample in filter(is_ordinary, itertools.islice(samples, MOST_SAMPLES)):
            with contextlib.suppress(Exception), recording:
                results = tree_leaves(info.op(sample.input, *sample.args, **sample.kwargs))
                results = [result for result in results if getattr(result, "requires_grad", False)]
                gradients = [torch.arange(1.0, x.numel() + 1).cos().view(x.shape).to(x.dtype) for x in results]
                torch.autograd.backward(results, gradients)
            if info.inplace_variant:
                args = copied((sample.input, *sample.args))
                with contextlib.suppress(Exception), torch.no_grad(), recording:
                    info.inplace_variant(*args, **sample.kwargs)
    return recording.calls


def variations(op, args, kwargs):
    """The call with its dimensions counted from the end, and with tensors that could be norms."""
    tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
    count = tensors[0].dim() + any(name in op.name() for name in ADDING_A_DIM)

    def from_the_end(name, value):
        is_dim = name.startswith("dim")
        return tree_map(lambda dim: dim - count if is_dim and type(dim) is int and dim >= 0 else dim, value)

    names = [parameter.name for parameter in op._schema.arguments]
    call = tuple(map(from_the_end, names, args)), {name: from_the_end(name, value) for name, value in kwargs.items()}
    if sort_of(*call) != sort_of(args, kwargs) and "_fft_" not in op.name():  # which trust theirs, and may crash
        yield call
    if op._schema.name not in NEEDING_SORTED_VALUES and any(x.is_floating_point() and (x < 0).any() for x in tensors):
        yield tree_map_only(torch.Tensor, lambda x: x.abs() if x.is_floating_point() else x, args), kwargs
