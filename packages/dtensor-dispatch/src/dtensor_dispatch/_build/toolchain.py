"""Compiling the generated C++ against the installed torch."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

from .._errors import MOVE_CACHE, Unavailable, is_system_error
from . import sources

_LIBRARIES = ("c10", "torch_cpu", "torch_python")
_SET_COMPILER = "Set CXX to a C++20 compiler, such as g++ 12 or later."
_CORRECT_FLAGS = "Correct or unset DTENSOR_DISPATCH_CXXFLAGS."
_INSTALL_WHOLE_TORCH = "Install a torch that comes with its C++ headers and libraries."
# What any compiler that can build the module accepts.
_PROBE = """
#include <span>
#include <string>
template <typename T> requires (sizeof(T) > 0) bool probe(const T& text) { return text.starts_with("a"); }
template bool probe(const std::string&);
"""
_DISK_FULL = re.compile("No space left on device|Disk quota exceeded")
_OUT_OF_MEMORY = re.compile("Killed|out of memory|memory exhausted")
_MISSING_FILE = re.compile("No such file or directory|file not found|cannot find -l")


def find_compiler() -> list[str]:
    if chosen := os.environ.get("CXX", "").strip():
        try:
            command = shlex.split(chosen)
        except ValueError:
            command = [chosen]
        if shutil.which(command[0]):
            return command
        raise Unavailable(f"CXX names the compiler {chosen!r}, which was not found", "Set CXX to a C++20 compiler.")
    for name in ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return [path]
    raise Unavailable("no C++ compiler was found", "Install g++ or clang++, or set CXX to a C++20 compiler.")


def flags() -> list[str]:
    """The options that shape the binary, and so belong in the cache key."""
    return [*_own_flags(), *_extra_flags()]


def _own_flags() -> list[str]:
    import torch

    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    return [*"-std=c++20 -O3 -fPIC -fno-plt -fwrapv -shared -fvisibility=hidden -DNDEBUG -w".split(), abi]  # noqa: SIM905


def _extra_flags() -> list[str]:
    try:
        return shlex.split(os.environ.get("DTENSOR_DISPATCH_CXXFLAGS", ""))
    except ValueError as error:
        raise Unavailable(f"DTENSOR_DISPATCH_CXXFLAGS cannot be read ({error})", _CORRECT_FLAGS) from error


def compile_module(folder: Path) -> Path:
    """Build in `folder`, and return the extension module."""
    compiler, binary = find_compiler(), folder / "module.so"
    headers, libraries = _torch_folders()
    # Python's before torch's, since one of those may be a whole environment's, with another Python in it.
    includes = [sources.NATIVE, sources.ROOT, _python_headers(), *headers]
    command = [*compiler, *flags(), *(f"-I{path}" for path in includes), str(_translation(folder)), "-o", str(binary)]
    command += [*(f"-L{path}" for path in libraries), *(f"-l{name}" for name in _LIBRARIES)]
    if sys.platform == "darwin":
        command += ["-undefined", "dynamic_lookup"]
    done = _run(command, folder)
    if done.returncode or not binary.is_file():
        lines = done.stderr.splitlines()
        errors = "\n".join(([line for line in lines if "error" in line] or lines)[:5])
        cause = f"the build failed, as {compiler[0]} exited with status {done.returncode}\n{errors}".strip()
        raise Unavailable(cause, _remedy(compiler, done, folder))
    return binary


def _python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        raise Unavailable(f"Python.h is not in {folder}", "Install Python's headers, such as python3-dev.")
    return folder


def _torch_folders() -> tuple[list[Path], list[Path]]:
    """Of its headers and of its libraries. `torch.utils.cpp_extension` knows, but importing it starts CUDA's driver."""
    import torch

    # conda-forge keeps the headers under the prefix, which for a venv is that of the environment beneath it. A wheel
    # must not see the prefix, which may hold another torch.
    package = Path(torch.__file__).parent
    is_whole = all((package / "include" / name).is_dir() for name in ("ATen", "pybind11"))
    roots = [package] if is_whole else [package, Path(sys.base_prefix)]
    headers = [root / "include" for root in roots]
    if not any((folder / "ATen/core/Tensor.h").is_file() for folder in headers):
        raise Unavailable(f"torch's C++ headers are not in {' or '.join(map(str, headers))}", _INSTALL_WHOLE_TORCH)
    return [*headers, *(folder / "torch/csrc/api/include" for folder in headers)], [package / "lib"]


def _run(command: list[str], folder: Path) -> "subprocess.CompletedProcess[str]":
    # The compiler's temporary files go where they will be swept up, and its messages are in the words that we know.
    environment = {**os.environ, "TMPDIR": str(folder), "LC_ALL": "C"}
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    except OSError as error:
        if not is_system_error(error):
            raise
        raise Unavailable(f"the compiler {command[0]} did not start ({error})", _SET_COMPILER) from error


def _remedy(compiler: list[str], failed: "subprocess.CompletedProcess[str]", folder: Path) -> str:
    def passes_probe(options: list[str]) -> bool:
        source, binary = folder / "probe.cpp", folder / "probe.so"
        source.write_text(_PROBE)
        return not _run([*compiler, *options, str(source), "-o", str(binary)], folder).returncode and binary.is_file()

    if _DISK_FULL.search(failed.stderr):
        return MOVE_CACHE
    if failed.returncode == -signal.SIGKILL or _OUT_OF_MEMORY.search(failed.stderr):
        return "The compiler seems to have run out of memory. Give it 2 GB, or build ahead of time elsewhere."
    if not passes_probe(_own_flags()):
        return _SET_COMPILER
    if _extra_flags() and not passes_probe(flags()):
        return _CORRECT_FLAGS
    if _MISSING_FILE.search(failed.stderr):
        return _INSTALL_WHOLE_TORCH
    if _extra_flags():
        return _CORRECT_FLAGS
    return "The compiler accepts C++20, so please report this as a bug."


def _translation(folder: Path) -> Path:
    try:
        return sources.shipped_translation() or sources.translate(folder)
    except (ImportError, RuntimeError) as error:
        cause = f"the package has no generated C++ for its sources, and Cython could not make it ({error})"
        raise Unavailable(cause, "Install the package with pip, or install Cython.") from error
