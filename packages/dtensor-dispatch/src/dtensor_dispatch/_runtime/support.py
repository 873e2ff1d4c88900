"""Whether this process can run the loop."""

import os
import sys
import sysconfig

from .._errors import Unavailable
from .._patching.fingerprint import installed_release, tested_releases

TESTED_TORCH = tested_releases()
USE_TESTED = f"Install torch {TESTED_TORCH[0]} to {TESTED_TORCH[-1]}."


def _says_no(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("0", "false", "off", "no")


def _says_yes(variable: str) -> bool:
    return bool(os.environ.get(variable, "").strip()) and not _says_no(variable)


def turned_off() -> bool:
    return _says_no("DTENSOR_DISPATCH")


def corrections_turned_off() -> bool:
    return _says_no("DTENSOR_DISPATCH_CORRECTIONS")


def is_tested() -> bool:
    return installed_release() in TESTED_TORCH


def check_distributed() -> None:
    import torch

    if not torch.distributed.is_available():
        raise Unavailable("this torch was built without torch.distributed", "Install a build that has it.")


def check_platform() -> None:
    """No fingerprint covers what our C++ assumes of torch's, so the loop needs a tested release."""
    import torch

    if not is_tested() and not _says_yes("DTENSOR_DISPATCH_ALLOW_UNTESTED_TORCH"):
        remedy = f"{USE_TESTED} To try this one anyway, set DTENSOR_DISPATCH_ALLOW_UNTESTED_TORCH=1."
        raise Unavailable(f"torch {torch.__version__} is untested", remedy)
    check_distributed()
    if sys.platform == "win32":
        raise Unavailable("Windows is not supported", "Use Linux.")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise Unavailable("the loop relies on the GIL, which this Python lacks", "Use a default build of Python.")
