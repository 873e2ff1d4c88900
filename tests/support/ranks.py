"""Running a test on real gloo ranks, or alone in a process of its own."""

import contextlib
import datetime
import faulthandler
import functools
import gc
import importlib
import inspect
import math
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest

TIMEOUT = 300
GROUP_TIMEOUT = datetime.timedelta(seconds=TIMEOUT)

# Or each rank would import these. None of them starts CUDA's driver, which a fork could not use.
PRELOADED = ["torch._dynamo", "torch._functorch.aot_autograd", "pytest", "hypothesis", "warm_up"]
PRELOADED += [f"torch.distributed.{name}" for name in ("fsdp", "pipelining", "tensor.debug", "tensor.experimental")]
# What any first compilation imports. These may ask the driver about devices.
_PRELOADED_WITHOUT_CUDA = [f"torch._inductor.{name}" for name in ("compile_fx", "lowering", "scheduler")]
_PRELOADED_WITHOUT_CUDA += ["torch._dynamo.repro.after_dynamo", "torch.export._trace"]


@functools.cache
def forks():
    """The multiprocessing context whose processes start with torch imported, and unchanged by us."""
    import torch

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED if torch.cuda.is_available() else PRELOADED + _PRELOADED_WITHOUT_CUDA)
    return context


def on_ranks(*shape, timeout=TIMEOUT):
    """Run the test on each rank of a mesh of this shape, which it gets as `mesh`. With no shape, run it alone."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            mesh_shape = arguments.pop("mesh_shape", shape)
            run(test, arguments, math.prod(mesh_shape), functools.partial(_join_on_gloo, mesh_shape), timeout)

        signature = inspect.signature(test)
        kept = [parameter for parameter in signature.parameters.values() if parameter.name != "mesh"]
        if len(shape) > 0 and isinstance(shape[0], tuple):
            kept.append(inspect.Parameter("mesh_shape", inspect.Parameter.KEYWORD_ONLY))
            launch = pytest.mark.parametrize("mesh_shape", shape, ids=str)(launch)
        launch.__signature__ = signature.replace(parameters=kept)
        return launch

    return decorate


isolated = on_ranks()


def _join_on_gloo(shape, rank, count, store):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    if not shape:
        return {}
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=GROUP_TIMEOUT)
    return {"mesh": init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp", "tp")[-len(shape) :])}


def run(test, arguments, count, join, timeout=TIMEOUT):
    """Run a decorated test in `count` processes. In each, `join(rank, count, store)` gives its other arguments."""
    with tempfile.TemporaryDirectory() as folder:
        job = (test.__module__, test.__name__, arguments, join, count, folder, timeout, gc.get_threshold())
        running = [forks().Process(target=_rank, args=(*job, rank)) for rank in range(count)]
        processes, deadline = running.copy(), time.monotonic() + timeout
        for process in processes:
            process.start()
        while running and not any(process.exitcode for process in processes) and time.monotonic() < deadline:
            wait([process.sentinel for process in running], timeout=1)
            running = [process for process in running if process.is_alive()]
        codes = [process.exitcode for process in processes]
        for process in running:
            process.kill()
            process.join()
        if codes != [0] * count:
            errors = [path.read_text() for path in sorted(Path(folder).glob("error*"), key=os.path.getmtime)]
            pytest.fail("\n".join([f"exit codes {codes} (None: still running)", *errors[:1]]), pytrace=False)


def _rank(module, name, arguments, join, count, folder, timeout, thresholds, rank):
    import torch
    import torch.distributed as dist

    gc.freeze()  # a collection would copy every page of what was preloaded
    gc.set_threshold(*thresholds)  # the server has those of startup/sitecustomize.py
    faulthandler.enable()
    faulthandler.dump_traceback_later(timeout - 5)
    # With more ranks than cores, gloo's thread would preempt the holder of a lock, and then spin on it.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        test = importlib.import_module(module).__dict__[name].__wrapped__
        store = dist.FileStore(f"{folder}/store", count)
        test(**arguments, **join(rank, count, store))
        # No rank leaves while another may still be talking to it.
        store.set(f"done {rank}", "")
        store.wait([f"done {other}" for other in range(count)], GROUP_TIMEOUT)
    except BaseException:
        Path(folder, f"error{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)
