"""Tensor subclasses that do their own ops, as torchao's do."""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only


class Logged(torch.Tensor):
    """It holds a plain tensor, and logs each op that it is asked for."""

    log = []  # noqa: RUF012

    def __new__(cls, inner):
        options = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device, **options)
        made.inner = inner
        return made

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __tensor_unflatten__(cls, tensors, *_):
        return cls(tensors["inner"])

    def __repr__(self):
        return f"{type(self).__name__}({self.inner})"

    def tolist(self):
        return self.inner.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if not all(issubclass(kind, Logged) for kind in types):
            return NotImplemented
        cls.log.append(op)
        inner_args, inner_kwargs = tree_map_only(Logged, lambda one: one.inner, (args, kwargs or {}))
        result = tree_map_only(torch.Tensor, cls, op(*inner_args, **inner_kwargs))
        return return_and_correct_aliasing(op, args, kwargs or {}, result)


class Watching(Logged):
    """It also logs the functions that Python calls on it."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") not in ("__get__", "size", "stride", "dim"):
            cls.log.append(("function", function))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


class Scaled(Logged):
    """FSDP2 gathers it in half precision, with a scale for each rank."""

    def fsdp_pre_all_gather(self, mesh):
        scale = self.inner.abs().amax().view(1, 1)
        return ((self.inner / scale).half(), scale), None

    def fsdp_post_all_gather(self, outputs, metadata, dtype, *, out=None):
        values, scales = outputs
        whole = (values.view(len(scales), -1) * scales).view(values.shape).to(dtype)
        if out is None:
            return whole, (whole,)
        out.data.copy_(whole)
