"""The options of `run`, and how they pass to other processes in the environment."""

import os
import warnings
from dataclasses import asdict, dataclass, fields

VARIABLE = "DTENSOR_DISPATCH_AUTO"


@dataclass(frozen=True)
class Options:
    strict: bool = False
    verify: bool = False
    report: bool = False
    json: bool = False
    all_ranks: bool = False
    merge_collectives: bool = False

    @property
    def wants_report(self) -> bool:
        return self.report or self.json or self.all_ranks

    def export(self) -> None:
        os.environ[VARIABLE] = ",".join(["1", *(name.replace("_", "-") for name, on in asdict(self).items() if on)])


def from_environment() -> Options | None:
    """None if the variable does not ask for the loop."""
    words = set(os.environ.get(VARIABLE, "").lower().replace("_", "-").replace(",", " ").split())
    if words <= {"0", "false", "off", "no"}:
        return None
    known = {field.name.replace("_", "-"): field.name for field in fields(Options)}
    if unknown := words - {*known, "1", "true", "on", "yes"}:
        message = f"{VARIABLE} is ignored: it takes 1, or any of {', '.join(known)}, and not {', '.join(unknown)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    return Options(**{name: word in words for word, name in known.items()})
