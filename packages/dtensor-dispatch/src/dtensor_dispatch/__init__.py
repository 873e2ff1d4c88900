"""A compiled dispatch loop under torch's own DTensor.

Call `enable()` once in each process. Importing the package changes nothing in torch.
"""

from ._errors import PlanMismatch, WrongResultWarning
from ._report.comparison import Comparison, compare
from ._report.stats import Stats, reset_stats, stats
from ._report.text import report
from ._runtime.switch import clear_cache, disable, enable, enabled, is_enabled, set_cache_limit

__version__ = "0.1.0"

__all__ = [
    "Comparison",
    "PlanMismatch",
    "Stats",
    "WrongResultWarning",
    "clear_cache",
    "compare",
    "disable",
    "enable",
    "enabled",
    "is_enabled",
    "report",
    "reset_stats",
    "set_cache_limit",
    "stats",
]
