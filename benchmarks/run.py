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


def rows_of(suite: str, python: str = sys.executable) -> Iterator[dict[str, Any]]:
    launcher = TORCHRUN if suite.endswith(" on gloo") else ()
    command = [python, *launcher, str(HERE / "measure.py"), suite]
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


def torchtitan_versions(python: str) -> str:
    code = (
        "import platform; from importlib.metadata import version;"
        "print(f\"Python {platform.python_version()}, torch {version('torch')}, torchtitan {version('torchtitan')}\")"
    )
    done = subprocess.run([python, "-c", code], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{python} lacks torchtitan or torch. Name a Python that has both with --torchtitan-python")
    return done.stdout.strip()


def write(stem: Path, lines: list[str], results: dict[str, Any]) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".md").write_text("\n".join([*lines, ""]))
    text = json.dumps(results, separators=(",", ":")).replace('{"suite', '\n{"suite')
    stem.with_suffix(".json").write_text(text + "\n")


def earlier_results(path: Path) -> dict[str, Any]:
    """One line names the machine of all rows, so only those from this machine can be kept."""
    results = json.loads(path.read_text()) if path.exists() else {}
    if results.get("machine") != machine():
        sys.exit(f"--only keeps the other rows of {path}, but it has none from {machine()}. Run every suite")
    return results


def run_on_cpu(folder: Path, only: list[str] | None, torchtitan_python: str) -> None:
    from chart import draw

    results = earlier_results(folder / "results.json") if only else {"machine": machine(), "timings": []}
    suites = [suite for suite in SUITES if not only or suite in only]
    if "torchtitan" in suites:
        results["torchtitan"] = torchtitan_versions(torchtitan_python)
    timed = [row for row in results.pop("timings") if row["suite"] not in suites]
    for number, suite in enumerate(suites, 1):
        print(f"[{number}/{len(suites)}] {suite}", flush=True)
        for row in rows_of(suite, torchtitan_python if suite == "torchtitan" else sys.executable):
            if suite == "memory":
                results["memory_growth_mib"] = row["MiB"]
            else:
                timed.append(row)
            print(f"{row['MiB']:.0f} MiB" if suite == "memory" else table_row(row), flush=True)
    timed.sort(key=lambda row: SUITES.index(row["suite"]))
    lines = [
        "# Benchmark results",
        f"\nWritten by `nox -s bench` on {machine()}. The torchtitan rows ran on {results['torchtitan']}. "
        "Times are microseconds for one call.\n",
        "| Suite | Case | Plain tensors | Stock | Ours | By hand | spmd-types | Times faster than stock |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
        *map(table_row, timed),
        f"\nAfter 10,000 distinct shapes, another 100,000 raise peak memory by {results['memory_growth_mib']:.0f} MiB.",
        "\n## The report's estimate\n",
        "| Suite | Case | Measured saving | Estimated |",
        "|---|---|--:|--:|",
        *(estimate_row(row) for row in timed if "estimated_saving" in row),
    ]
    write(folder / "results", lines, results | {"timings": timed})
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
    parser.add_argument(
        "--torchtitan-python", default=sys.executable, help="runs the torchtitan suite, which needs torch 2.16"
    )
    parser.add_argument(
        "--only", nargs="+", choices=SUITES, metavar="SUITE", help="run these CPU suites, and keep the other rows"
    )
    options = parser.parse_args()
    if options.device == "cuda":
        run_on_cuda(options.output)
    else:
        run_on_cpu(options.output, options.only, options.torchtitan_python)
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()
