"""Starting the loop with the options of `run`, and saying how it went as the process ends."""

import atexit
import os
import signal
import sys
import threading
from dataclasses import dataclass, field

from .._report.facts import own_rank
from .._report.stats import stats
from .._report.text import report
from .._runtime.switch import enable, state
from .options import Options

_SECONDS_TO_REPORT = 3  # after SIGTERM


@dataclass
class _Ending:
    options: Options | None = None
    may_be_idle: bool = False  # such as a launcher or a data loader, which should then say nothing
    is_reported: bool = False
    is_terminated: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


ending = _Ending()


def start(options: Options, may_be_idle: bool) -> None:
    enable(options.strict, verify=options.verify, merge_collectives=options.merge_collectives or None)
    is_first, ending.options, ending.may_be_idle = ending.options is None, options, may_be_idle
    if is_first and (options.wants_report or options.verify):
        atexit.register(_report)
    if is_first and options.wants_report and state.native and state.native.watch_for_termination():
        threading.Thread(target=_report_on_termination, name="dtensor-dispatch", daemon=True).start()


def _report() -> None:
    with ending.lock:
        options, counted = ending.options or Options(), stats()
        is_idle = ending.may_be_idle and not (counted.hits or counted.misses or counted.fallbacks)
        was_reported, ending.is_reported = ending.is_reported, True
        try:
            if was_reported or is_idle:
                return
            if options.wants_report:
                report(json=options.json, rank=None if options.all_ranks else 0)
            elif own_rank() == 0:
                print(f"dtensor-dispatch: verify checked {counted.verified} plans against torch", file=sys.stderr)
        finally:
            if ending.is_terminated:  # also if the program came to its end meanwhile
                os.kill(os.getpid(), signal.SIGTERM)


def _report_on_termination() -> None:
    if state.native is not None:
        state.native.wait_for_termination(_SECONDS_TO_REPORT)
        ending.is_terminated = True
        _report()
