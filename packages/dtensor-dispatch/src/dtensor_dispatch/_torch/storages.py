"""The private names with which we follow the memory of local tensors, real or traced."""

import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes

from . import DTENSOR_SLOTS, AsyncCollectiveTensor, DTensor

PLAIN = (torch.Tensor, torch.nn.Parameter)
LOCAL_TENSOR = (DTensor, DTENSOR_SLOTS[0])
increment_version: Any = torch._C._increment_version
below_autograd: Any = torch._C._AutoDispatchBelowADInplaceOrView


class Geometry(NamedTuple):
    """Where a tensor lies in its storage. Unlike the tensor, this does not keep the storage alive."""

    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]
    is_conj: bool
    is_neg: bool

    def over(self, storage: Any) -> torch.Tensor:
        if not storage.nbytes() and self.shape.numel():  # `set_` would allocate it again
            raise RuntimeError("The memory of a DTensor has been freed, and a view of it is still in use")
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        torch._C._set_conj(tensor.set_(storage, self.offset, self.shape, self.stride), self.is_conj)
        torch._C._set_neg(tensor, self.is_neg)
        return tensor


def geometry_of(tensor: Any) -> Geometry:
    return Geometry(
        tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    )


def address_of(storage: torch.UntypedStorage) -> int:
    """That of the C++ object, which native code can also read."""
    return int(storage._cdata)


def without_async(local: Any) -> Any:
    return local.elem if type(local) is AsyncCollectiveTensor else local


def tracer_of(local: Any) -> Any:
    """The mode in which ops on a traced tensor run, or None."""
    if type(local) is FunctionalTensor:
        return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    return local.fake_mode if type(local) is FakeTensor else None


def is_in_a_graph(local: Any) -> bool:
    """For a traced tensor: whether ops on it are recorded, or will be."""
    return type(local) is FunctionalTensor or get_proxy_mode() is not None


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def state_of(tensor: DTensor) -> tuple[int, int, int]:
    """The address of its memory, and the versions that show writes by a graph or to the local tensor."""
    local: Any = tensor._local_tensor
    if type(local) is not torch.Tensor:
        local = without_async(local)
    return address_of(local.untyped_storage()), version_of(tensor), version_of(local)


def shares_memory(tensor: DTensor) -> bool:
    """Whether anything else holds its local tensor, or another tensor in that memory. Hold neither while you ask."""
    return _count_holders(tensor) not in _counts_when_alone()


def _count_holders(tensor: Any) -> tuple[int, ...]:
    local = tensor._local_tensor
    of_base = () if (base := local._base) is None else (sys.getrefcount(base), base._use_count())
    of_memory = torch._C._storage_Use_Count(local.untyped_storage()._cdata)
    return sys.getrefcount(local), local._use_count(), of_memory, *of_base


@functools.cache
def _counts_when_alone() -> list[tuple[int, ...]]:
    """Of a new tensor, and of a view of one. They differ between versions of Python and of torch."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        makers = torch.clone, torch.t
        holders = [types.SimpleNamespace(_local_tensor=make(torch.empty(1, device="cpu"))) for make in makers]
    return list(map(_count_holders, holders))


def is_view_op(op: Any) -> bool:
    return bool(op._schema._is_view_op())


@contextlib.contextmanager
def unseen(is_traced: bool) -> Iterator[None]:
    """For ops of our own on local tensors. A tracer must see them, and autograd and other modes must not."""
    modes = contextlib.nullcontext() if is_traced else _disable_current_modes()
    with modes, torch._C.DisableTorchFunction(), below_autograd():
        yield
