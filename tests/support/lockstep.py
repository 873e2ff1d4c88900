"""Seeing that a rank would be left waiting, without anyone waiting.

Before each collective, and at the end of a call, the ranks meet and say where they are.
"""

import contextlib
import functools
import zlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

COLLECTIVES = ("all_reduce", "all_reduce_", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")


class Stranded(BaseException):
    """The ranks are not at the same collective."""


class Lockstep:
    def __init__(self):
        self._group = dist.new_group()
        self.is_broken = False
        self.issued = []  # each collective's name, ranks and bytes
        self.is_talking = False  # a timer must not interrupt then, which would leave the ranks a collective apart

    @contextlib.contextmanager
    def _talking(self):
        self.is_talking = True
        try:
            yield
        finally:
            self.is_talking = False

    def share(self, *numbers):
        """Every rank's numbers."""
        with _disable_current_modes():
            found = torch.empty(dist.get_world_size(), len(numbers), dtype=torch.int64)
            self._group.allgather([list(found)], [torch.tensor(numbers, dtype=torch.int64)]).wait()
            return found.tolist()

    def meet(self, place, peers=(), size=0):
        self.issued.append((place, peers, size))
        if not self.is_broken:
            said = self.share(*(zlib.crc32(repr(fact).encode()) for fact in (place, peers)), size)
            places, groups, sizes = ({tuple(row[:length]) for row in said} for length in (1, 2, 3))
            self.is_broken = len(places) > 1 or len(sizes) > len(groups)
        if self.is_broken:
            raise Stranded

    def finish(self):
        """Whether the ranks kept in step since the last call of this."""
        with contextlib.suppress(Stranded):
            self.meet("the end")
        kept, self.is_broken = not self.is_broken, False
        return kept

    @contextlib.contextmanager
    def watching(self):
        def kernel(op, keys, tensor, *args):
            group = args[-1]
            group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
            with self._talking():
                if not tensor.is_meta:
                    self.meet(op.name(), dist.get_process_group_ranks(group), tensor.nbytes)
                return op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), tensor, *args)

        def meeting_first(name, function):
            def call(*args, **kwargs):
                with self._talking():
                    self.meet(name)
                    return function(*args, **kwargs)

            return mock.patch.object(dist, name, call)

        with torch.library._scoped_library("_c10d_functional", "IMPL") as library, contextlib.ExitStack() as patches:
            for name in COLLECTIVES:
                op = getattr(torch.ops._c10d_functional, name).default
                library.impl(name, functools.partial(kernel, op), "BackendSelect", with_keyset=True)
            for name in ("all_reduce", "batch_isend_irecv"):
                patches.enter_context(meeting_first(name, getattr(dist, name)))
            yield self
