"""Starting the loop once a process has imported DTensor. `dtensor_dispatch_auto.pth` calls `arm` as Python starts.

torch imports DTensor in the middle of other modules that we need whole, so we wait for the outermost import to end.
"""

import functools
import importlib.machinery
import sys
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from . import process
from .options import Options, from_environment

HOOK_FILE = "dtensor_dispatch_auto.pth"


class _Watcher:
    """A finder that finds nothing itself."""

    def __init__(self, options: Options) -> None:
        self._options, self._thread = options, threading.local()

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if not name.startswith("torch.") or getattr(self._thread, "is_importing", False) or _is_importing("torch"):
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            vars(spec.loader)["exec_module"] = functools.partial(self._execute, spec.loader)  # each file has its own
        return spec

    def _execute(self, loader: Any, module: ModuleType) -> None:
        del loader.exec_module
        self._thread.is_importing = True
        try:
            loader.exec_module(module)
        finally:
            self._thread.is_importing = False
        if "torch.distributed.tensor" in sys.modules and disarm():
            # The import system would do this next, and what we import relies on it.
            parent, _, child = module.__name__.rpartition(".")
            setattr(sys.modules[parent], child, sys.modules[module.__name__])
            process.start(self._options, may_be_idle=True)


def _is_importing(name: str) -> bool:
    return bool(getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False))


def arm() -> None:
    disarm()  # Python may read a folder's .pth files twice
    if (options := from_environment()) is not None:
        sys.meta_path.insert(0, _Watcher(options))  # type: ignore[arg-type]


def disarm() -> bool:
    """Whether it was armed. The list is replaced, since an import may be going through it."""
    before = sys.meta_path
    if is_armed := any(isinstance(finder, _Watcher) for finder in before):
        sys.meta_path = [finder for finder in before if not isinstance(finder, _Watcher)]
    return is_armed
