"""Watching the collectives on an accelerator, and carrying those that the process group cannot."""

import functools

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

# In each, the first argument receives the result, and the second is the input unless it works in place.
COLLECTIVES = (
    "allreduce_",
    "broadcast_",
    "scatter_",
    "allgather_",
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
    "alltoall_base_",
)
_GLOO_CARRIES_ON_CUDA = ("allreduce_", "broadcast_")
_KEY = torch.DispatchKey.BackendSelect  # below the Python key, where a dispatch mode would send calls to stock


class Transport:
    """While this lives, each collective on the device, and the first wait for it, goes to `note`."""

    def __init__(self, device_type, backend, note):
        self._device_type, self._backend, self._note = device_type, backend, note
        self._unawaited = set()
        self._libraries = [torch.library.Library(name, "IMPL") for name in ("c10d", "_c10d_functional")]
        for name in COLLECTIVES:
            self._libraries[0].impl(name, functools.partial(self._collective, name), _KEY.name, with_keyset=True)
        self._libraries[1].impl("wait_tensor", self._wait, _KEY.name, with_keyset=True)

    def _collective(self, name, keys, *args):
        op, tensors = getattr(torch.ops.c10d, name).default, _tensors(args)
        if tensors[0].device.type != self._device_type:
            return op.redispatch(keys.remove(_KEY), *args)
        self._note(f"{name} {[(tuple(tensor.shape), tensor.dtype) for tensor in tensors]} {_describe_peers(args)}")
        self._unawaited.update(tensor.untyped_storage()._cdata for tensor in _tensors(args[0]))
        if self._backend == "fake" and name.lstrip("_").startswith(("reduce_scatter", "alltoall")):
            # Before torch 2.13, the fake group leaves these results unwritten.
            for result, source in zip(_tensors(args[0]), _tensors(args[1]), strict=True):
                result.copy_(source.flatten()[: result.numel()].view_as(result))
        if self._device_type == "cuda" and (self._backend != "gloo" or name in _GLOO_CARRIES_ON_CUDA):
            return op.redispatch(keys.remove(_KEY), *args)
        return _through_host(op, args)

    def _wait(self, keys, tensor):
        if (storage := tensor.untyped_storage()._cdata) in self._unawaited:
            self._unawaited.remove(storage)
            self._note("wait for a collective")
        return torch.ops._c10d_functional.wait_tensor.default.redispatch(keys.remove(_KEY), tensor)


class _Delivery(dist.Work):
    """A result reaches the device only when it is waited for, so that a missing wait gives wrong values."""

    alive = set()  # noqa: RUF012  C++ holds only its own half of the object

    def __init__(self, targets, results):
        super().__init__()
        self._pending = list(zip(targets, results, strict=True))
        self.alive.add(self)

    def wait(self, timeout=None):
        while self._pending:
            target, result = self._pending.pop()
            target.data.copy_(result)
        return True


def _through_host(op, args):
    on_host = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), args)
    returned = op(*on_host)
    dist.Work.unbox(returned[-1] if isinstance(returned, tuple) else returned).wait()
    for target in _tensors(args[0]):
        target.data.fill_(-77)
    work = _Delivery(_tensors(args[0]), _tensors(on_host[0])).boxed()
    return (args[0], work) if isinstance(returned, tuple) else work


def _tensors(arguments):
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def _describe_peers(args):
    group, *reductions = (argument for argument in args if isinstance(argument, torch.ScriptObject))
    ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(group))
    return ranks, [reduction.op() for reduction in reductions]
