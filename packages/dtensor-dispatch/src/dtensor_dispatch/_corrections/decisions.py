"""What torch has decided for one call, and the ways to overrule it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from .. import _torch
from .._torch import DTensorSpec, decisions
from .kinds import Kind

Handler = Callable[[_torch.Op, tuple[Any, ...], dict[str, Any]], Any]


class Replicated(NamedTuple):
    """Have torch decide again, with the operands replicated along these mesh dimensions."""

    kind: Kind
    mesh_dims: Collection[int]
    operands: Collection[int] | None = None  # their places, if not all


class Restated(NamedTuple):
    """Have torch decide again, with one argument in a form that means the same, and that its rule understands."""

    kind: Kind
    name: str
    value: Any
    as_keyword: bool = False  # only for the last positional argument


class Handled(NamedTuple):
    """Run each such call in Python."""

    kind: Kind | None  # None for a repair of torch's dispatch
    handler: Handler
    replayed_as: decisions.OutputSharding | None = None  # a decision from which the loop does what the handler would
    warns_if_skipped: bool = False


Remedy = Replicated | Restated | Handled | None


@dataclasses.dataclass
class HandledSharding(decisions.OutputSharding):
    """torch's decision, for those who only ask, with the remedy that runs in its place."""

    remedy: Any = None


class Decision:
    def __init__(self, schema: _torch.OpSchema, sharding: decisions.OutputSharding) -> None:
        self.schema, self.sharding, self.op = schema, sharding, schema.op
        self.name: str = self.op.name().removeprefix("aten::").partition(".")[0]
        self.stem = self.name.removesuffix("_")  # the same in place

    @functools.cached_property
    def given(self) -> list[DTensorSpec]:
        return decisions.specs_in(self.schema.args_schema)

    @functools.cached_property
    def used(self) -> list[DTensorSpec]:
        """The operands, as the local op gets them."""
        wanted = self.sharding.redistribute_schema
        return decisions.specs_in(wanted.args_schema) if self.sharding.needs_redistribute and wanted else self.given

    @functools.cached_property
    def results(self) -> list[DTensorSpec]:
        return decisions.specs_in(self.sharding.output_spec)

    @functools.cached_property
    def outputs(self) -> list[DTensorSpec]:
        """The results, or else the list that an op such as `_foreach_add_` writes to."""
        writes_to_first = not self.results and self.name.endswith("_")
        return self.used[: len(decisions.specs_in(self.schema.args_schema[0]))] if writes_to_first else self.results

    @property
    def mesh(self) -> _torch.DeviceMesh:
        return (self.given or self.results)[0].mesh

    def mesh_dims(self) -> Iterator[int]:
        """Those with several ranks. Nothing can go wrong along another."""
        return (dim for dim, size in enumerate(self.mesh.shape) if size > 1)

    @functools.cached_property
    def _arguments(self) -> dict[str, Any]:
        return _torch.arguments_of(self.op, self.schema.args_schema, self.schema.kwargs_schema)

    def argument(self, name: str) -> Any:
        """None if the op has no such argument."""
        return self._arguments.get(name)

    def given_argument(self, name: str) -> Any:
        """None also if the call leaves it out."""
        given = [*list(self._arguments)[: len(self.schema.args_schema)], *self.schema.kwargs_schema]
        return self._arguments[name] if name in given else None


def dtype_of(spec: DTensorSpec) -> torch.dtype:
    assert spec.tensor_meta is not None  # or the decision is not reviewed
    return spec.tensor_meta.dtype


def is_integral(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def with_operands(args: Any, targets: list[Any], change: Callable[[Any, Any], Any]) -> Any:
    """With `change(tensor, target)` in place of each tensor whose target is not None."""
    each = iter(targets)
    return decisions.tree_map_only(
        torch.Tensor, lambda tensor: tensor if (target := next(each, None)) is None else change(tensor, target), args
    )
