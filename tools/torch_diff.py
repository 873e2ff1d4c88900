"""Print the functions of torch's that we depend on and that a version has changed, as diffs."""

import argparse
import difflib
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).absolute().parents[1]
LOCKS = {
    path.relative_to(ROOT / "packages").parts[2]: path for path in sorted(ROOT.glob("packages/*/src/**/torch-lock.tsv"))
}


def named_places(package: str) -> dict[str, list[str]]:
    """Each place with the features that name it. On a torch that lacks what the package imports, those in its lock."""
    locked = {place: ["a feature that did not import"] for place in [*read_lock(LOCKS[package]).values()][-1]}
    try:
        declared = importlib.import_module(f"{package}._torch_places").locked_places()
    except (ImportError, AttributeError) as error:
        print(f"{package} does not import on this torch: {error}", file=sys.stderr)
        return locked
    return dict(declared)


def describe_installed_torch() -> dict[str, Any]:
    import torch

    found: dict[str, Any] = {}
    for package, lock in LOCKS.items():
        folder = ".".join(lock.parent.relative_to(ROOT / "packages").parts[2:])
        fingerprint = importlib.import_module(f"{folder}.fingerprint")
        found[package] = {
            place: {
                "fingerprint": fingerprint.fingerprint(value := fingerprint.stored_at(place)),
                "source": "" if value is None else "\n".join(fingerprint.sources_of(value)),
                "users": users,
            }
            for place, users in named_places(package).items()
        }
    return {"version": torch.__version__.partition("+")[0], "packages": found}


def python_with(version: str, environments: Path) -> str:
    if os.path.isfile(version):
        return version
    folder = environments / f"torch-{version}"
    python = str(folder / "bin" / "python")
    if not os.path.exists(python) or subprocess.run([python, "-m", "pip", "-qq", "show", "torch"]).returncode:
        subprocess.run([sys.executable, "-m", "venv", str(folder)], check=True)
        if subprocess.run([python, "-m", "pip", "install", "--quiet", f"torch=={version}", "numpy"]).returncode:
            sys.exit(f"{version} is neither a version of torch that pip can install, nor a Python that has torch")
    return python


def describe(version: str, environments: Path) -> dict[str, Any]:
    paths = [*map(str, ROOT.glob("packages/*/src")), str(ROOT / "tools")]
    code = "import json, torch_diff; print(json.dumps(torch_diff.describe_installed_torch()))"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "DTENSOR_DISPATCH_AUTO": "0"}
    command = [python_with(version, environments), "-c", code]
    return json.loads(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])


def order_of(version: str) -> list[int]:
    """A nightly, such as 2.17.0.dev1 or 2.17.0a0, counts as its release."""
    return [int(number) for number in version.replace("a", ".").split(".")[:3]]


def read_lock(path: Path) -> dict[str, dict[str, str]]:
    (_, *versions), *rows = (line.split("\t") for line in path.read_text().splitlines())
    return {version: {row[0]: row[column] for row in rows} for column, version in enumerate(versions, 1)}


def update_locks(described: dict[str, Any]) -> None:
    for package, found in described["packages"].items():
        lock = read_lock(LOCKS[package]) | {described["version"]: {key: found[key]["fingerprint"] for key in found}}
        versions = sorted(lock, key=order_of)
        rows = [["place", *versions], *([key, *(lock[one].get(key, "?") for one in versions)] for key in sorted(found))]
        LOCKS[package].write_text("".join("\t".join(row) + "\n" for row in rows))
        if lacking := [version for version in versions if any(lock[version].get(key, "?") == "?" for key in found)]:
            print(f"{package} names places that its lock lacks for {' '.join(lacking)}. Update those too.")


def print_changes(new: dict[str, Any], environments: Path) -> None:
    locked = list(read_lock(next(iter(LOCKS.values()))))
    base = [locked[0], *(version for version in locked if order_of(version) <= order_of(new["version"]))][-1]
    changes = [
        (package, place)
        for package, found in new["packages"].items()
        for column in [read_lock(LOCKS[package])[base]]
        for place in found
        if found[place]["fingerprint"] != column.get(place)
    ]
    old = describe(base, environments) if changes else new
    for package, place in changes:
        before, after = (side["packages"][package][place] for side in (old, new))
        print(f"\n{place}\nnamed by {package}: {', '.join(after['users'])}")
        lines = [side["source"].splitlines() for side in (before, after)]
        print(*difflib.unified_diff(*lines, base, new["version"], lineterm=""), sep="\n")
    count = sum(map(len, new["packages"].values()))
    print(f"torch {new['version']}: {len(changes)} of {count} places differ from the lock's {base}")


def main() -> None:
    parser = argparse.ArgumentParser("nox -s torch_diff --", description=__doc__)
    parser.add_argument("versions", nargs="+", help="such as 2.17.0, or the Python of an environment that has a torch")
    parser.add_argument("--update", action="store_true", help="write them to the locks, and print no diffs")
    parser.add_argument("--environments", type=Path, default=ROOT / ".nox", help="where each torch is installed")
    given = parser.parse_args()
    for version in given.versions:
        described = describe(version, given.environments)
        update_locks(described) if given.update else print_changes(described, given.environments)


if __name__ == "__main__":
    main()
