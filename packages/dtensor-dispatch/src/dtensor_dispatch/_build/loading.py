"""Getting the native module: from the cache, or else by compiling it. Every failure is an `Unavailable`."""

import contextlib
import importlib.util
import sys
import sysconfig
from collections.abc import Collection
from pathlib import Path
from types import ModuleType

from .._errors import MOVE_CACHE, PACKAGE, Unavailable, ignoring_system_errors, is_system_error
from . import cache, sources, toolchain

_NOT_EXECUTABLE = "failed to map segment"  # the loader's words for a file system mounted with noexec


def cache_key() -> str:
    import torch

    facts = (
        sources.source_hash(),
        torch.__version__,
        torch.version.git_version,
        toolchain.flags(),
        sysconfig.get_config_var("SOABI"),
        sysconfig.get_platform(),
    )
    return cache.digest(repr(facts).encode())


def load() -> ModuleType:
    """A cached module may not load here, as when it was built against a newer libc. Then one is built that does."""
    unloadable = []
    for path in cache.modules(_key()):
        try:
            return _import(path)
        except ImportError as error:
            if _NOT_EXECUTABLE in str(error):
                raise _does_not_load(error) from error
            unloadable.append(path)
    for _ in range(2):  # the first may be what yet another machine built meanwhile
        path = build(unloadable)
        try:
            return _import(path)
        except ImportError as error:
            failure = _does_not_load(error)
            if path in unloadable:
                break
            unloadable.append(path)
    raise failure


def build(unwanted: Collection[Path] = ()) -> Path:
    """The native module's file for this torch and Python, compiled now unless the cache has one that is wanted."""
    key = _key()

    def cached() -> Path | None:
        return next((path for path in cache.modules(key) if path not in unwanted), None)

    if path := cached():
        return path
    toolchain.find_compiler()
    try:
        with cache.lock(key) as waited:
            if not waited:
                return cached() or _compile_into_cache(key)
        # If the build that we waited for failed, all who waited try at once. In turn, the last rank would be very late.
        return cached() or _compile_into_cache(key)
    except OSError as error:
        if not is_system_error(error):
            raise
        raise Unavailable(f"the build cache cannot be used ({error})", MOVE_CACHE) from error


def _key() -> str:
    try:
        return cache_key()
    except OSError as error:
        if not is_system_error(error):
            raise
        raise Unavailable(f"the package's sources cannot be read ({error})", "Install the package again.") from error


def _compile_into_cache(key: str) -> Path:
    with cache.workspace(key) as workspace:
        with ignoring_system_errors(), contextlib.suppress(ValueError):  # stderr may be closed
            notice = f"dtensor-dispatch: building the native module into {cache.folder()} (once, about a minute)"
            print(notice, file=sys.stderr, flush=True)
        return cache.publish(key, toolchain.compile_module(workspace))


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"{PACKAGE}._native", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _does_not_load(error: ImportError) -> Unavailable:
    if _NOT_EXECUTABLE in str(error):
        remedy = MOVE_CACHE
    elif any(library in str(error) for library in ("GLIBC", "CXXABI")):
        remedy = "The compiler is newer than the libraries that this Python loads. Set CXX to one that matches them."
    else:
        remedy = "Check CXX and DTENSOR_DISPATCH_CXXFLAGS, and that torch's headers and libraries are of one build."
    return Unavailable(f"the native module does not load ({error})", remedy)
