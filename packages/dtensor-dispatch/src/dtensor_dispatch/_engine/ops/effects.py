"""Which of its arguments a call writes to."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from ... import _torch

# Each is marked as written, but is so only if the other argument is given, and is not false.
_ONLY_WITH = {"grads": "grad_scale", "running_mean": "training", "running_var": "training", "noise": "training"}
_UPDATES_STATISTICS = re.compile(r"aten::((native|cudnn|miopen)_batch_norm|batch_norm_(update|gather)_stats\w*)")


@functools.cache
def written_parameters(op: _torch.Op) -> tuple[tuple[int, str], ...]:
    """The position and the name of each that the schema marks."""
    parameters = enumerate(_torch.schema_of(op).arguments)
    return tuple((position, one.name) for position, one in parameters if one.alias_info and one.alias_info.is_write)


@functools.cache
def undeclared_writes(op: _torch.Op) -> tuple[tuple[int, str], ...]:
    """The running statistics of the batch norms whose schemas do not say that they update these."""
    if not _UPDATES_STATISTICS.fullmatch(op.name().partition(".")[0]):
        return ()
    parameters = enumerate(_torch.schema_of(op).arguments)
    return tuple((position, one.name) for position, one in parameters if one.name in ("running_mean", "running_var"))


def written_in(op: _torch.Op, args: Any, kwargs: Any) -> Iterator[tuple[int, str]]:
    """Those of both sorts that this call does write to."""
    for position, name in written_parameters(op) + undeclared_writes(op):
        condition = _ONLY_WITH.get(name) if op.namespace == "aten" else None
        value = _torch.arguments_of(op, args, kwargs).get(condition, True) if condition else True
        if value is not None and value is not False:
            yield position, name


@functools.cache
def leaves_versions_alone(op: _torch.Op) -> bool:
    """Whether the op counts on its kernel to bump version counters, and so bumps only those of the local tensors."""
    return op.name().partition("::")[2].startswith(_torch.FOREACH_PREFIX) and not _torch.has_kernel(
        op, "ADInplaceOrView"
    )
