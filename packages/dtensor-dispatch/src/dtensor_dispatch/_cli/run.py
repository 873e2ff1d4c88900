"""Running a program, and the workers that it starts, with the loop on."""

import builtins
import multiprocessing.spawn
import os
import pkgutil
import runpy
import shutil
import signal
import sys
from dataclasses import dataclass
from importlib.machinery import BuiltinImporter, SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from .._errors import PACKAGE, Unavailable
from .._launch import auto, process
from .._launch.options import Options


def run_python(options: Options, command: list[str], is_module: bool) -> None:
    """Run `command` as Python would: a script, a directory, a zip or a module, and its arguments."""
    if _has_startup_hook():
        options.export()
    _start(options, may_be_idle=False)
    main = _replace_main()
    sys.argv = ["-m", *command[1:]] if is_module else command
    path = os.getcwd() if is_module or command[0] == "." else os.path.join(os.getcwd(), command[0])
    is_script = not is_module and pkgutil.get_importer(path) is None  # rather than a directory or a zip
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path)) if is_script else path
    elif not is_script and not is_module:
        sys.path.insert(0, path)
    try:
        if is_script:
            exec(_load_script(path, main), vars(main))
        else:  # Python itself calls this. The public functions of runpy put the old `__main__` back when they return.
            runpy._run_module_as_main(command[0] if is_module else "__main__", is_module)  # type: ignore[attr-defined]
    except (Exception, KeyboardInterrupt) as error:
        _hide_our_frames(error)
        raise


def _replace_main() -> ModuleType:
    """An empty `__main__`, as Python makes it. It stays, since threads and exit handlers outlive the program's end."""
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    return main


def _load_script(path: str, main: ModuleType) -> Any:
    is_compiled = path.endswith(".pyc")
    loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    # For source, `get_code` would write to `__pycache__`.
    return loader.get_code("__main__") if is_compiled else compile(loader.get_data(path), path, "exec")


def _hide_our_frames(error: BaseException) -> None:
    """Leave them out when Python prints `error`. It still ends the process, so the exit status is Python's."""
    show, frames = sys.excepthook, error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next

    def show_once(kind: type[BaseException], value: BaseException, _: object) -> None:
        sys.excepthook = show
        show(kind, value.with_traceback(frames), frames)

    sys.excepthook = show_once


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
