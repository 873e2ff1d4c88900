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
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from .._errors import ignoring_system_errors

_ABANDONED_AFTER = 24 * 3600  # seconds, for a build whose process cannot be looked up from here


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
    """Hold the key's lock if there can be one, and yield whether another process had it first."""
    waited = False
    with contextlib.ExitStack() as held:
        with ignoring_system_errors(), contextlib.suppress(ImportError):
            import fcntl

            folder().mkdir(parents=True, exist_ok=True)
            file = held.enter_context((folder() / f"{key}.lock").open("a"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the system releases it if this process is killed
            except BlockingIOError:
                waited = True
                fcntl.flock(file, fcntl.LOCK_EX)
        yield waited


@contextlib.contextmanager
def workspace(key: str) -> Iterator[Path]:
    """An empty folder for one build."""
    _sweep(key)
    # A new name each time, because the compiler of a killed build may still be writing to the last one.
    path = folder() / f"{key}-{_process_table()}-{os.getpid()}-{os.urandom(4).hex()}.tmp"
    path.mkdir(parents=True)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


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


def _sweep(key: str) -> None:
    """Delete what killed builds left behind."""
    for path in folder().glob(f"{key}-*-*-*.tmp"):
        _, table, process, *_ = path.stem.split("-")
        with ignoring_system_errors():
            has_ended = table == _process_table() and process.isdigit() and not _is_running(int(process))
            if has_ended or time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(path)


def _process_table() -> str:
    """Equal for two processes only if they know each other by the same ids."""
    facts = [socket.gethostname()]
    with ignoring_system_errors():
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return digest(repr(facts).encode())


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # another user's
        pass
    return True
