"""Copy some of the packages, and the siblings that they need, under a downstream package."""

import argparse
import re
import runpy
import shutil
import tempfile
from pathlib import Path

SOURCES = {path.parents[2].name: path.parent for path in Path(__file__).parents[1].glob("packages/*/src/*/__init__.py")}
MARKER = "VENDORED.txt"


def with_siblings(names: list[str]) -> list[str]:
    needs_core = any((SOURCES[name] / "_core.py").exists() for name in names)
    return sorted({*names, *["dtensor-core"] * needs_core})


def copy_package(name: str, folder: Path) -> str:
    """Return its version."""
    source = SOURCES[name]
    target = Path(shutil.copytree(source, folder / source.name, ignore=shutil.ignore_patterns("__pycache__", "*.cpp")))
    shutil.copy(source.parents[1] / "LICENSE", target)
    if (sibling := target / "_core.py").exists():
        sibling.write_text(sibling.read_text().replace("from dtensor_core", "from ..dtensor_core"))
    if (native_sources := target / "_build" / "sources.py").exists():
        runpy.run_path(str(native_sources))["translate"](target / "_engine")
    [version] = re.findall(r'^__version__ = "(.+)"$', (target / "__init__.py").read_text(), re.MULTILINE)
    (target / MARKER).write_text(f"{name} {version}\n\nA vendored copy. Vendoring again replaces this whole folder.\n")
    return version


def main() -> None:
    parser = argparse.ArgumentParser("nox -s vendor --", description=__doc__)
    parser.add_argument("destination", type=Path, help="a folder inside your package, such as src/yours/_vendor")
    parser.add_argument("packages", nargs="+", choices=sorted(SOURCES), type=lambda name: name.replace("_", "-"))
    given = parser.parse_args()
    names, destination = with_siblings(given.packages), given.destination.absolute()
    if destination.exists() and not destination.is_dir():
        parser.error(f"{destination} is not a folder")
    for target in (destination / SOURCES[name].name for name in names):
        if target.exists() and not (target / MARKER).exists():
            parser.error(f"{target} exists and is not a vendored copy, so nothing was changed")

    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination) as staging:
        versions = {name: copy_package(name, Path(staging)) for name in names}
        for name, version in versions.items():
            target = destination / SOURCES[name].name
            if target.exists():
                target.rename(Path(staging, f"{name}.old"))
            Path(staging, target.name).rename(target)
            print(f"{name} {version} -> {target}")
    (destination / "__init__.py").touch()


if __name__ == "__main__":
    main()
