"""The native module's sources, and their translation to C++. Needs no torch: the wheel build runs it too."""

import hashlib
from pathlib import Path

NATIVE = Path(__file__).parents[1] / "native"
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
    for path in sorted(path for path in NATIVE.rglob("*") if path.suffix in _SUFFIXES):
        digest.update(f"{path.relative_to(NATIVE).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def _stamp() -> bytes:
    return f"// Generated from sources with the hash {source_hash()}\n".encode()


def shipped_translation() -> Path | None:
    """The C++ that came with the package, unless the sources have been edited since."""
    path = NATIVE / TRANSLATION
    return path if path.is_file() and path.read_bytes().endswith(_stamp()) else None


def translate(folder: Path) -> Path:
    """Run Cython, and return the C++ file that it wrote in `folder`."""
    from Cython.Compiler import Main

    path = folder / TRANSLATION
    result = Main.compile(  # type: ignore[no-untyped-call]
        str(NATIVE / "_native.pyx"),
        full_module_name="_native",
        cplus=True,
        output_file=str(path),
        include_path=[str(NATIVE), str(NATIVE / "base")],
        compiler_directives=_DIRECTIVES,
    )
    if result.num_errors:
        raise RuntimeError(f"Cython found {result.num_errors} errors in {NATIVE}")
    with path.open("ab") as file:
        file.write(_stamp())
    return path
