"""Running a program, and the workers that it spawns, with the loop on."""

import atexit
import multiprocessing.spawn
import os
import runpy
import sys
from dataclasses import astuple, dataclass
from typing import Any

from .._runtime.report import report
from .._runtime.stats import stats
from .._runtime.switch import enable


@dataclass(frozen=True)
class Options:
    strict: bool
    verify: bool
    report: bool
    json: bool
    all_ranks: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _start_worker, astuple(self)


def run(options: Options, command: list[str], is_module: bool) -> None:
    """`command` is a script or a module, and its arguments."""
    _start(options, is_worker=False)
    sys.argv = command
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0]))
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(command[0], run_name="__main__")


def _start_worker(*fields: bool) -> None:
    _start(Options(*fields), is_worker=True)


def _start(options: Options, is_worker: bool) -> None:
    enable(options.strict, verify=options.verify)
    prepare, may_be_idle = multiprocessing.spawn.get_preparation_data, is_worker

    def prepare_worker(name: str) -> dict[str, Any]:
        nonlocal may_be_idle
        may_be_idle = True
        # A spawned process unpickles this before anything else, and the options start it as they load.
        return {**prepare(name), __name__: options}

    def report_at_exit() -> None:
        counted = stats()
        if counted.hits or counted.misses or counted.fallbacks or not may_be_idle:
            report(json=options.json, rank=None if options.all_ranks else 0)

    multiprocessing.spawn.get_preparation_data = prepare_worker
    if options.report or options.json or options.all_ranks:
        atexit.register(report_at_exit)
