"""The one place that imports dtensor-core."""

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

__all__ = [
    "Layout",
    "Opaque",
    "Partial",
    "Placement",
    "Replicate",
    "Run",
    "Shard",
    "Spec",
    "StridedShard",
    "bridge",
    "chunk",
    "local_runs",
    "local_shape",
    "padded_length",
    "shard_runs",
]
