"""Running a test on an accelerator, simulated or real, and comparing what happens there with stock."""

import difflib
import functools
import gc
import inspect
import itertools
import threading
from typing import NamedTuple

import torch
import torch.distributed as dist

import dtensor_dispatch

from . import ranks, simulated
from .dtensors import describe, first_difference, on_stock
from .fused import without_graph
from .transport import Transport

FAKE_RANK, FAKE_RANKS = 1, 4


def on_device(test):
    """Run the test in processes of its own, where `device` is a `Device`.

    One that also takes `mesh` runs on each rank, once for each `backend` that the folder's conftest.py names.
    """
    signature = inspect.signature(test)
    fixtures = ["device_type", "backend"] if "mesh" in signature.parameters else ["device_type"]

    @functools.wraps(test)
    def launch(device_type, backend=None, **arguments):
        library = simulated.build() if device_type == "sim" else None
        count = {"gloo": 2, "nccl": 2 if torch.cuda.device_count() > 1 else 1}.get(backend, 1)
        ranks.run(test, arguments, count, functools.partial(_join, device_type, backend, library))

    names = [name for name in signature.parameters if name not in ("device", "mesh")] + fixtures
    launch.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    )
    return launch


def _join(device_type, backend, library, rank, count, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if library:
        simulated.install(library)
    else:
        torch.cuda.set_device(rank if backend == "nccl" else 0)
    device = Device(device_type, backend)
    gc.freeze()  # `observe` collects often, and need not look at torch's own objects each time
    if backend is None:
        return {"device": device}
    if backend == "fake":
        rank, count, store = FAKE_RANK, FAKE_RANKS, FakeStore()
    # Given plain "gloo" on a machine with a GPU, a mesh would switch to NCCL, which cannot share one.
    backends = "cpu:gloo,cuda:gloo" if (backend, device_type) == ("gloo", "cuda") else backend
    dist.init_process_group(backends, store=store, rank=rank, world_size=count, timeout=ranks.GROUP_TIMEOUT)
    device.transport = Transport(device_type, backend, device.note)
    dtensor_dispatch.enable(strict=True)
    return {"device": device, "mesh": init_device_mesh(device_type, (count,), mesh_dim_names=("tp",))}


class Observed(NamedTuple):
    result: object
    log: list
    peak: int  # the most bytes held at once, beyond those held before

    def assert_as(self, stock, when):
        changes = difflib.unified_diff(*([*map(str, side.log)] for side in (stock, self)), "stock", "ours", lineterm="")
        assert self.log == stock.log, "\n".join([f"{when}, the log differs", *changes])
        assert self.result == stock.result, f"{when}, {first_difference(self.result, stock.result)[:2000]}"
        assert self.peak <= stock.peak, f"{when}, memory peaks at {self.peak} bytes, and on stock at {stock.peak}"


class Device:
    """`type` is for `device=`, and `module` is `torch.cuda` or its like."""

    def __init__(self, device_type, backend):
        self.type, self.module = device_type, getattr(torch, device_type)
        self.is_real = device_type == "cuda"
        self.has_peers = backend != "fake"
        self.can_capture = self.is_real and backend != "gloo"
        self._log = []

    def randn(self, *shape, dtype=torch.float32):
        """From the CPU's generator, so that the device's own is left for the test."""
        return torch.randn(shape).to(self.type, dtype)

    def keep_busy(self):
        """Delay the current stream, so that whatever fails to wait for it reads stale memory."""
        if self.is_real:
            torch.cuda._sleep(20_000_000)

    def capture(self, step, before_capture):
        """Warm `step` up, and return a function that replays it as a CUDA graph, or where there are none, calls it."""
        side = self.module.Stream()
        side.wait_stream(self.module.current_stream())
        with self.module.stream(side):
            for _ in range(3):
                step()
        self.module.current_stream().wait_stream(side)
        before_capture()
        if not self.can_capture:
            return step
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
            result = step()

        def replay():
            graph.replay()
            return result

        return replay

    def note(self, what):
        if self.is_real:
            on_main = threading.current_thread() is threading.main_thread()
            self._log.append((what, on_main, torch.cuda.current_stream().stream_id))
        else:
            self.module.add_to_log(what)

    def take_log(self):
        """What happened since the last call, on which thread, and on which streams, numbered as they appear.

        A real device shows only collectives and the waits for them. The simulated one adds kernels (a run of them
        as one), waits between streams, and `record_stream`.
        """
        entries, self._log = self._log if self.is_real else self.module.take_log(), []
        numbers = {0: 0}
        return [
            (what, "caller" if on_main else "device thread", *(numbers.setdefault(s, len(numbers)) for s in streams))
            for (what, on_main, *streams), repeats in itertools.groupby(entries)
            for _ in ([what] if what == "kernel" else repeats)
        ]

    def _free_last_backward(self):
        """The device's thread lets go of a backward's gradients after its caller goes on, but before the next one."""
        nothing = torch.empty(0, device=self.type, requires_grad=True)
        with torch.enable_grad():
            nothing.clone().backward(nothing.detach())

    def observe(self, run):
        self._free_last_backward()
        gc.collect()
        torch.manual_seed(0)
        self.module.reset_peak_memory_stats()
        before = self.module.memory_allocated()
        self.take_log()
        gc.disable()  # or the peak would depend on when a collection happens to come
        try:
            result = run()
        finally:
            gc.enable()
        log, peak = self.take_log(), self.module.max_memory_allocated() - before
        self.module.synchronize()
        return Observed(without_graph(describe(result)), log, peak)

    def assert_as_stock(self, run, may_fall_back=()):
        """`run` must give stock's result and log with no more memory, when it plans and when it replays.

        Every call must be replayed, but for those whose name or reason has one of the words in `may_fall_back`.
        Returns the log.
        """
        with on_stock():
            first, warm = self.observe(run), self.observe(run)
        # Only the peak of stock's first run counts, since it also did the program's own lazy set-up.
        self.observe(run).assert_as(warm._replace(peak=max(first.peak, warm.peak)), "in the first run")
        dtensor_dispatch.reset_stats()
        self.observe(run).assert_as(warm, "in the run that records the backward of composite ops")
        self.observe(run).assert_as(warm, "in the warm run")
        stats = dtensor_dispatch.stats()
        unexpected = [key for key in stats.fallbacks if not any(word in " ".join(key) for word in may_fall_back)]
        assert stats.hits and not stats.misses and not unexpected, stats
        return warm.log
