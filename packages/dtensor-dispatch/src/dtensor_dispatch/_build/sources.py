"""The native module's sources, and their translation to C++. Needs no torch: the wheel build runs it too."""

import hashlib
import runpy
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
NATIVE = ROOT / "_engine"
_REASONS = ROOT / "_reasons.py"
TRANSLATION = "_native.cpp"
_SUFFIXES = (".pyx", ".pxi", ".pxd", ".h")
_DIRECTIVES = {
    "language_level": 3,
    "auto_pickle": False,
    "wraparound": False,
    "cdivision": True,
    "emit_code_comments": False,
}


def source_hash() -> str:
    digest = hashlib.sha256(repr(_DIRECTIVES).encode())
    for path in sorted(path for path in ROOT.rglob("*") if path.suffix in _SUFFIXES or path == _REASONS):
        digest.update(f"{path.relative_to(ROOT).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def _stamp() -> bytes:
    return f"// Generated from sources with the hash {source_hash()}\n".encode()


def shipped_translation() -> Path | None:
    """The C++ that came with the package, unless the sources have been edited since."""
    path = NATIVE / TRANSLATION
    return path if path.is_file() and path.read_bytes().endswith(_stamp()) else None


def _write_includes(folder: Path) -> None:
    """The two files that `_native.pyx` includes, and that no one writes by hand."""
    reasons = runpy.run_path(str(_REASONS))["Reason"]
    (folder / "reasons.pxi").write_text("".join(f"cdef str {one.name} = {one.value!r}\n" for one in reasons))
    parts = (path.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob("_features/*/*.pxi")))
    (folder / "features.pxi").write_text("".join(f'include "{part}"\n' for part in parts))


def translate(folder: Path) -> Path:
    """Run Cython, and return the C++ file that it wrote in `folder`."""
    from Cython.Compiler import Main

    path = folder / TRANSLATION
    with tempfile.TemporaryDirectory() as generated:
        _write_includes(Path(generated))
        result = Main.compile(  # type: ignore[no-untyped-call]
            str(NATIVE / "_native.pyx"),
            full_module_name="_native",
            cplus=True,
            output_file=str(path),
            include_path=[generated, *map(str, (ROOT, NATIVE / "base", *sorted(ROOT.glob("_features/*/"))))],
            compiler_directives=_DIRECTIVES,
        )
    if result.num_errors:
        raise RuntimeError(f"Cython found {result.num_errors} errors in {ROOT}")
    with path.open("ab") as file:
        file.write(_stamp())
    return path
