"""The one place that imports dtensor-core."""

# ruff: noqa: F401
from dtensor_core import (
    Layout,
    Opaque,
    Partial,
    Placement,
    Replicate,
    Run,
    Shard,
    Spec,
    StridedShard,
    bridge,
    chunk,
    local_runs,
    local_shape,
    padded_length,
    shard_runs,
)
