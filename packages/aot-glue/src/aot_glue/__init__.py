"""A `torch.compile` call that costs little more than its graph.

Importing the package changes nothing in torch.
"""

from ._api import backend, compile, compile_in_place, explain
from ._graph import Explanation

__version__ = "0.1.0"

__all__ = ["Explanation", "backend", "compile", "compile_in_place", "explain"]
