"""The folder of built modules, which many machines may share.

A module's file is named by what it was built for and by a hash of its own bytes, so a
damaged one is noticed before it is loaded. Finding one needs no lock and no write access.

The lock only saves work, since it may not reach other machines, or not exist. Builds are safe
without it: each has a folder of its own, and none deletes or replaces what another may be using.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from .._errors import ignoring_system_errors

_LONGEST_WAIT, _ABANDONED_AFTER = 300, 24 * 3600  # seconds


def folder() -> Path:
    if chosen := os.environ.get("DTENSOR_DISPATCH_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "dtensor_dispatch"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def modules(key: str) -> list[Path]:
    """The whole ones. There may be several, built on machines with other system libraries."""
    found = []
    with ignoring_system_errors():
        for path in sorted(folder().glob(f"{key}-*.so")):
            with ignoring_system_errors():
                if _is_whole(path):
                    found.append(path)
    return found


@contextlib.contextmanager
def lock(key: str) -> Iterator[bool]:
    """Hold the key's lock if it can be had, and yield whether another process had it first."""
    import filelock

    waited, file = False, filelock.FileLock(folder() / f"{key}.lock")
    with contextlib.ExitStack() as held:
        with ignoring_system_errors(), contextlib.suppress(filelock.Timeout, NotImplementedError):
            folder().mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(file.acquire(timeout=0))
            except filelock.Timeout:
                waited = True
                held.enter_context(file.acquire(timeout=_LONGEST_WAIT))
        yield waited


@contextlib.contextmanager
def workspace(key: str) -> Iterator[Path]:
    """An empty folder for one build. Those that killed builds left behind go once they are old."""
    folder().mkdir(parents=True, exist_ok=True)
    for path in folder().glob(f"{key}-*.tmp"):
        with ignoring_system_errors():
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(path)
    with tempfile.TemporaryDirectory(".tmp", f"{key}-", folder(), ignore_cleanup_errors=True) as name:
        yield Path(name)


def publish(key: str, binary: Path) -> Path:
    path = folder() / f"{key}-{digest(binary.read_bytes())}.so"
    # A link never replaces the same module from another machine, whose processes would lose its pages.
    with ignoring_system_errors():
        os.link(binary, path)
    if not (path.exists() and _is_whole(path)):
        binary.replace(path)
    return path


def _is_whole(module: Path) -> bool:
    return module.stem.endswith(digest(module.read_bytes()))
