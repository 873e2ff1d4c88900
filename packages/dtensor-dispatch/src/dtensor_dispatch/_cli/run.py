"""Running a program, and the workers that it starts, with the loop on."""

import multiprocessing.spawn
import os
import runpy
import shutil
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import PACKAGE, Unavailable
from .._launch import auto, process
from .._launch.options import Options


def run_python(options: Options, command: list[str], is_module: bool) -> None:
    """`command` is a script or a module, and its arguments."""
    if _has_startup_hook():
        options.export()
    _start(options, may_be_idle=False)
    sys.argv = command
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0]))
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(command[0], run_name="__main__")


def is_command(name: str) -> bool:
    """Rather than a script. A file of Python's is a script even if it is executable."""
    found = shutil.which(name)
    if found is None or not os.path.isfile(name):
        return found is not None
    with open(name, "rb") as file:
        start = file.readline(256)
    is_foreign = start.startswith(b"\x7fELF") or (start.startswith(b"#!") and b"python" not in start)
    return is_foreign and not name.endswith(".py") and os.path.samefile(found, name)


def run_command(options: Options, command: list[str]) -> None:
    """It takes this process's place, so it gets the signals and gives the exit status."""
    if not _has_startup_hook():
        cause = f"{auto.HOOK_FILE} is not installed, so the workers of {command[0]} cannot be reached"
        raise Unavailable(cause, "Install dtensor-dispatch with pip, or give `run` a script.")
    options.export()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)


def _has_startup_hook() -> bool:
    is_vendored = "." in PACKAGE
    return not is_vendored and any(Path(folder, auto.HOOK_FILE).is_file() for folder in sys.path)


@dataclass
class _Worker:
    """A spawned process unpickles this before anything else, which starts it. That needs no startup hook."""

    options: Options

    def __reduce__(self) -> tuple[Any, ...]:
        return _start, (self.options, True)


def _start(options: Options, may_be_idle: bool) -> None:
    auto.disarm()
    process.start(options, may_be_idle)
    prepare = multiprocessing.spawn.get_preparation_data

    def prepare_worker(name: str) -> dict[str, Any]:
        process.ending.may_be_idle = True
        return {**prepare(name), __name__: _Worker(options)}

    multiprocessing.spawn.get_preparation_data = prepare_worker
