import contextlib
import os
from collections.abc import Iterator

PACKAGE = str(__package__)  # under whatever name it is vendored
FOLDER = os.path.join(os.path.dirname(__file__), "")
MOVE_CACHE = "Set DTENSOR_DISPATCH_CACHE_DIR to a folder with room, that you can write to and run programs from."


class PlanMismatch(RuntimeError):
    """Under `enable(verify=True)`: a plan that was about to be replayed is not what torch decides."""


class WrongResultWarning(UserWarning):
    """torch's DTensor is about to give another result than plain tensors would, since a correction is skipped."""


class Unavailable(RuntimeError):
    """Why the loop cannot run, and what to do about it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"dtensor-dispatch cannot run: {self.cause}. {self.remedy}"


def is_system_error(error: OSError) -> bool:
    """False for the `TimeoutError` of a signal's handler, which is an `OSError` too, but is the program's."""
    return error.errno is not None or not isinstance(error, TimeoutError)


@contextlib.contextmanager
def ignoring_system_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_system_error(error):
            raise
