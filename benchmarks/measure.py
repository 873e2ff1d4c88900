"""Time the cases in one process, and print a line of JSON for each.

Alone, it uses torch's fake process group, so that collectives take no time. Under
torchrun, it times whole steps on real gloo ranks.
"""

import gc
import importlib
import io
import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import dtensor_dispatch
from cases import SUITES, Case, Work, sharded

ROUNDS = 5
ROUND_SECONDS = 0.05
GLOO_ROUND_SECONDS = 0.7  # waiting for a peer varies far more
FEWEST_CALLS = 4
GPU_CALLS = 5
ESTIMATED = ("transformers", "torchtitan", "optimizers", "steps", "steps on gloo")
# Suites with a module of their own, which may need more than torch: its name, the device and the number of ranks.
MODULES = {
    "transformers": ("transformers_llama", "cpu", 2),
    "torchtitan": ("titan", "cpu", 4),
    "first step": ("first_steps", "cpu", 8),
    "compiled steps": ("compiled_steps", "cpu", 2),
    "Llama 3 8B": ("llama3", "cuda", 8),
}


def seconds(work: Work, calls: int) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / calls


def cold_time(work: Work) -> float:
    gc.collect()  # or one variant pays for the garbage of another
    return seconds(work, 1)


def warm_time(work: Work) -> float:
    seconds(work, 2)
    gc.collect()  # or the garbage of planning is collected during a warm call
    if torch.cuda.is_initialized():
        return seconds(work, GPU_CALLS)
    if dist.get_backend() != "gloo":
        return seconds(work, max(FEWEST_CALLS, int(ROUND_SECONDS / seconds(work, 1))))
    calls = [max(2, int(GLOO_ROUND_SECONDS / seconds(work, 1)))]
    dist.broadcast_object_list(calls)  # ranks must make the same number
    return seconds(work, calls[0])


def measure(case: Case) -> dict[str, float]:
    """Median microseconds by variant. Variants take turns, so that a busy machine slows them alike."""
    works = {"plain": case.plain, "stock": case.stock, "ours": case.ours or case.stock}
    works |= {"spmd-types": case.spmd_types, "by hand": case.by_hand}
    samples: dict[str, list[float]] = {variant: [] for variant, work in works.items() if work}
    for _ in range(1 if case.calls else ROUNDS):
        for variant, times in samples.items():
            if variant == "ours":
                dtensor_dispatch.enable(strict=True, merge_collectives=case.merges)
            else:
                dtensor_dispatch.disable()
            times += [cold_time(works[variant]) for _ in range(case.calls or 0)] or [warm_time(works[variant])]
    dtensor_dispatch.disable()
    return {variant: 1e6 * statistics.median(times) for variant, times in samples.items()}


def estimated_saving(case: Case) -> float:
    """The microseconds that the report would say one warm call saves."""
    with dtensor_dispatch.enabled(strict=True, merge_collectives=case.merges):
        seconds(case.ours or case.stock, 3)
        dtensor_dispatch.reset_stats()
        seconds(case.ours or case.stock, 1)
        dtensor_dispatch.report(json=True, rank=None, file=(text := io.StringIO()))
    return 1e6 * json.loads(text.getvalue())["estimated_seconds_saved"]


def memory_growth(mesh: DeviceMesh) -> float:
    """The MiB by which the process's peak grows over 100,000 shapes, after a first 10,000."""
    dtensor_dispatch.enable(strict=True)
    peaks = []
    for indices in (range(10_000), range(10_000, 110_000)):
        for index in indices:
            x = sharded(torch.empty(2 + index % 350, 2 + index // 350, dtype=torch.uint8), mesh)
            x + x
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    return peaks[1] - peaks[0]


def make_mesh(device: str, ranks: int) -> DeviceMesh:
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    return init_device_mesh(device, (ranks,))


def print_rows(suite: str, cases: Iterable[Case]) -> None:
    for case in cases:
        row = {"suite": suite, "case": case.name, "microseconds": measure(case)}
        if suite in ESTIMATED:
            row["estimated_saving"] = estimated_saving(case)
        if dist.get_rank() == 0:
            print(json.dumps(row), flush=True)


def main() -> None:
    torch.set_num_threads(1)
    suite = sys.argv[1]
    if suite == "memory":
        print(json.dumps({"MiB": memory_growth(make_mesh("cpu", 2))}))
    elif suite in MODULES:
        module, device, ranks = MODULES[suite]
        print_rows(suite, importlib.import_module(module).steps(make_mesh(device, ranks)))
    else:
        print_rows(suite, SUITES[suite.removesuffix(" on gloo")](make_mesh("cpu", 2)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
