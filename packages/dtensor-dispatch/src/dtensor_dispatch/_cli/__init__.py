"""The `dtensor-dispatch` command."""

from .main import main

__all__ = ["main"]
