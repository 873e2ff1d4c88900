"""An op that torch runs as several others, such as `linear`, as one plan with one autograd node.

The forward needs no planner: native code records the parts. The backward mirrors formulas that are C++ in torch, so it
is not in the lock. Each is held against torch's own node instead (`checking.py`).
"""

import functools
from typing import Any

import torch

from ..._patching.feature import Feature
from . import planning

_OPS = ("linear", "matmul", "layer_norm", "rms_norm")  # none returns a view of an argument


@functools.cache
def _install_kernels(native: Any) -> None:
    native.bind_composites(planning)
    for name in _OPS:
        native.install_composite_kernel(getattr(torch.ops.aten, name).default)


_KERNELS = f"The `PythonTLSSnapshot` kernels of `{'`, `'.join(_OPS)}`"
FEATURES = [Feature("composite ops", lambda patches: _install_kernels(patches.native), also=_KERNELS)]
