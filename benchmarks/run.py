"""Run the benchmarks, and write results.md, results.json and chart.svg, or for a GPU, cuda.md and cuda.json."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
SUITES = (
    *("transformers", "torchtitan", "first step", "ops", "boundary", "optimizers", "steps", "new shapes"),
    *("compiled calls", "compiled steps", "steps on gloo", "memory"),
)
VARIANTS = ("plain", "stock", "ours", "by hand", "spmd-types")
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1")


def rows_of(suite: str) -> Iterator[dict[str, Any]]:
    launcher = TORCHRUN if suite.endswith(" on gloo") else ()
    command = [sys.executable, *launcher, str(HERE / "measure.py"), suite]
    paths = os.pathsep.join(filter(None, [str(HERE.parent / "examples"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        yield from (json.loads(line) for line in process.stdout if line.startswith("{"))
    if process.returncode:
        sys.exit(f"the {suite} benchmark failed, so nothing was written")


def table_row(row: dict[str, Any]) -> str:
    times = row["microseconds"]
    cells = [f"{times[name]:,.1f}" if name in times else "" for name in VARIANTS]
    return f"| {' | '.join([row['suite'], row['case'], *cells])} | {times['stock'] / times['ours']:.1f} |"


def estimate_row(row: dict[str, Any]) -> str:
    stock, ours, estimate = row["microseconds"]["stock"], row["microseconds"]["ours"], row["estimated_saving"]
    return f"| {row['suite']} | {row['case']} | {stock - ours:,.0f} | {estimate:,.0f} |"


def gpu_row(row: dict[str, Any]) -> str:
    times = row["microseconds"]
    cells = [f"{times[name] / 1000:,.1f}" for name in ("plain", "by hand", "stock", "ours")]
    ratios = [f"{ratio:.2f}" for ratio in (times["stock"] / times["ours"], times["ours"] / times["by hand"])]
    return f"| {' | '.join([row['case'], *cells, *ratios])} |"


def machine(gpu: str = "no GPU used") -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    cpu = names[0] if names else platform.machine()
    versions = f"Python {platform.python_version()}, torch {metadata.version('torch')}"
    return f"{cpu}, {os.cpu_count()} cores, {gpu}, {versions}"


def write(stem: Path, lines: list[str], results: dict[str, Any]) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".md").write_text("\n".join([*lines, ""]))
    text = json.dumps(results, separators=(",", ":")).replace('{"suite', '\n{"suite')
    stem.with_suffix(".json").write_text(text + "\n")


def run_on_cpu(folder: Path) -> None:
    from chart import draw

    rows = []
    for number, suite in enumerate(SUITES, 1):
        print(f"[{number}/{len(SUITES)}] {suite}", flush=True)
        for row in rows_of(suite):
            rows.append(row)
            print(table_row(row) if "case" in row else f"{row['MiB']:.0f} MiB", flush=True)
    *timed, memory = rows
    lines = [
        "# Benchmark results",
        f"\nWritten by `nox -s bench` on {machine()}. Times are microseconds for one call.\n",
        "| Suite | Case | Plain tensors | Stock | Ours | By hand | spmd-types | Times faster than stock |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
        *map(table_row, timed),
        f"\nAfter 10,000 distinct shapes, another 100,000 raise peak memory by {memory['MiB']:.0f} MiB.",
        "\n## The report's estimate\n",
        "| Suite | Case | Measured saving | Estimated |",
        "|---|---|--:|--:|",
        *(estimate_row(row) for row in timed if "estimated_saving" in row),
    ]
    write(folder / "results", lines, {"machine": machine(), "timings": timed, "memory_growth_mib": memory["MiB"]})
    draw(timed, folder / "chart.svg")


def run_on_cuda(folder: Path) -> None:
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"--device cuda needs a CUDA GPU, and torch {torch.__version__} finds none")
    rows = []
    for row in rows_of("Llama 3 8B"):
        rows.append(row)
        print(gpu_row(row), flush=True)
    hardware = f"{machine(torch.cuda.get_device_name())}, transformers {metadata.version('transformers')}"
    lines = [
        "# Benchmark results on a GPU",
        f"\nWritten by `nox -s bench -- --device cuda` on {hardware}. Times are milliseconds, for the layers of "
        "Llama 3 8B on one of eight tensor-parallel ranks. Collectives take no time.\n",
        "| Case | Plain tensors | By hand | Stock | Ours | Times faster than stock | Ours over by hand |",
        "|---|--:|--:|--:|--:|--:|--:|",
        *map(gpu_row, rows),
    ]
    write(folder / "cuda", lines, {"machine": hardware, "timings": rows})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=HERE.parent / "docs" / "benchmarks")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()
    (run_on_cuda if options.device == "cuda" else run_on_cpu)(options.output)
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()
