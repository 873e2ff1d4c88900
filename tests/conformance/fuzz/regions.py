"""torch's ways of running a part of a program otherwise. On plain tensors, each is the plain computation."""

import contextlib

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import context_parallel, local_map
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel


def moved(x, placements):
    return x.redistribute(placements=placements) if isinstance(x, DTensor) else x.view_as(x)


def whole(x):
    return moved(x, [Replicate()] * x.device_mesh.ndim) if isinstance(x, DTensor) else x


def placed_like(x, other):
    return moved(x, getattr(other, "placements", None) and _without_partials(other))


def _without_partials(x):
    return [Replicate() if placement.is_partial() else placement for placement in x.placements]


def mapped(function, x, placements=None):
    """For an elementwise function."""
    if not isinstance(x, DTensor):
        return function(x)
    placements = placements or _without_partials(x)
    return local_map(function, list(placements), (placements,), redistribute_inputs=True)(x)


def over_classes(loss, x, classes):
    """The gradient of a loss of `x` and its log-probabilities, whose last dimension has the classes."""
    if isinstance(x, DTensor):
        others = [Replicate()] * (x.device_mesh.ndim - 1)
        x, classes = moved(x, [*others, Shard(x.ndim - 1)]), whole(classes)
    x = x.detach().requires_grad_()
    with _always_left(loss_parallel()):
        return torch.autograd.grad(loss(x.log_softmax(-1).movedim(-1, min(x.ndim - 1, 1)), classes).sum(), x)[0]


@contextlib.contextmanager
def _always_left(context):
    """torch's stay in force if an exception passes through them."""
    context.__enter__()
    try:
        yield
    finally:
        context.__exit__(None, None, None)


def attended(x):
    """Self-attention over the first dimension. On the CPU, only the kernel that is made of other ops has a rule."""
    x = x.reshape(1, 1, x.size(0), -1)
    with sdpa_kernel(SDPBackend.MATH):
        if not isinstance(x, DTensor):
            return F.scaled_dot_product_attention(x, x, x)
        mesh = x.device_mesh[x.device_mesh.mesh_dim_names[-1]]
        own = x.full_tensor().repeat_interleave(mesh.size(), 2).chunk(mesh.size(), 2)[mesh.get_local_rank()]
        with _always_left(context_parallel(mesh)):
            own = F.scaled_dot_product_attention(own, own, own)
        result = DTensor.from_local(own, mesh, [Shard(2)]).full_tensor()[:, :, :: mesh.size()]
        return DTensor.from_local(result.contiguous(), x.device_mesh, [Replicate()] * x.device_mesh.ndim)


def compiled(function, *operands):
    if not isinstance(operands[0], DTensor):
        return function(*operands)
    torch._dynamo.reset_code_caches()
    return torch.compile(function, backend="aot_eager", dynamic=False)(*operands)


ALL = moved, whole, placed_like, mapped, over_classes, attended, compiled
