"""The command line."""

import argparse
import os
import sys

from .. import __version__
from .._build import loading
from .._errors import Unavailable
from .._launch import auto
from .._launch.options import Options
from .._runtime import support
from .doctor import doctor
from .run import is_command, run_command, run_python


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("dtensor-dispatch", description="A compiled dispatch loop under torch's DTensor.")
    parser.add_argument("--version", action="version", version=f"dtensor-dispatch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="compile the native module now, and print its path")
    commands.add_parser("doctor", help="check torch, the compiler and the cache, and say what to fix")
    # No flag here may abbreviate one of torchrun's, which would take it for its own.
    usage = "%(prog)s [options] (script.py | -m module | command) [argument ...]"
    run = commands.add_parser("run", help="run a program with the loop on", usage=usage, allow_abbrev=False)
    run.add_argument("--report", action="store_true", help="as it ends, print whether we helped, on rank 0")
    run.add_argument("--json", action="store_true", help="print the report as JSON")
    run.add_argument("--all-ranks", action="store_true", help="print the report on every rank")
    run.add_argument("--verify", action="store_true", help="check each plan against torch, once")
    run.add_argument(
        "--strict", action="store_true", help="fail, rather than run on stock torch, if the loop cannot run"
    )
    merging = "make fewer collectives, by adding gradients up in another order"
    run.add_argument("--merge-collectives", "--merge_collectives", dest="merges", action="store_true", help=merging)
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script or a command, and its arguments")
    return parser


def main() -> None:
    parser = _parser()
    given = parser.parse_args()
    auto.disarm()
    try:
        if given.command == "doctor":
            sys.exit(not doctor())
        elif given.command == "build":
            support.check_platform()
            print(loading.load().__file__)
        else:
            is_module = given.module is not None
            command = given.module + given.script if is_module else given.script[given.script[:1] == ["--"] :]
            if not command:
                parser.error("run needs a script, a command, or -m and a module")
            options = Options(given.strict, given.verify, given.report, given.json, given.all_ranks, given.merges)
            if not is_module and is_command(command[0]):
                run_command(options, command)
            elif is_module or os.path.exists(command[0]):
                run_python(options, command, is_module)
            else:
                parser.error(f"there is no script at {command[0]}, and no such command")
    except Unavailable as error:
        sys.exit(str(error))
