"""A template is an op's plan for one call, rewritten to fit any call of its shape class.

Each distinct size of a call is one of the class's *symbols*. A result's stride is 0 or 1, an operand's
stride, or some stride times a size. One call cannot always tell which, so a recipe keeps every such
*explanation*, and is used only when they still agree. An explanation is the product of two numbers,
given by their places in a row of the symbols, the operands' strides, and the strides found so far.

`shape_classes.pxi` finds a call's class, and keeps and applies the templates.
"""

from collections.abc import Iterable
from typing import Any, Protocol

from ..._core import Layout, Opaque, Spec, StridedShard, local_shape
from .. import masks
from ..records import OpCall, OpPlan, Recipe, Template
from ..specs import fields_of
from .size_readers import Pinned


class ShapeClass(Protocol):
    @property
    def symbols(self) -> list[int]: ...

    @property
    def strides(self) -> list[int]: ...

    @property
    def arguments(self) -> list[Any]: ...


def learn(call: OpCall, shape_class: ShapeClass, plan: OpPlan, holds_across_sizes: bool) -> Template | None:
    pins_sizes = isinstance(shape_class.arguments[-1], Pinned)
    if not plan.cacheable or masks.made_by(call, plan) or (_invents_split_factor(call, plan) and not pins_sizes):
        return None
    recipes = tuple(None if spec is None else _recipe(spec, call, shape_class) for spec in plan.outputs)
    if recipes.count(None) != plan.outputs.count(None):
        return None
    local_shape_at = None
    # squeeze's rewrite names dimensions, not sizes, so it stays as it is.
    if plan.rewrites and not str(call.signature.op).startswith("aten.squeeze"):
        (local_shape_at, value), *others = plan.rewrites
        output, coordinate = plan.outputs[0], call.meshes[0].get_coordinate()
        if others or output is None or coordinate is None or Opaque in map(type, output.layout.placements):
            return None
        if value != local_shape(output, coordinate):
            return None
    return Template(plan._replace(outputs=()), recipes, local_shape_at, holds_across_sizes)


def _recipe(output: Spec, call: OpCall, shape_class: ShapeClass) -> Recipe | None:
    symbols = {size: place for place, size in enumerate(shape_class.symbols)}
    if any(size not in symbols for size in output.shape):
        return None
    values = shape_class.symbols + shape_class.strides
    products = {(0, 1), (1, 1)}
    for place, size in enumerate((size for spec in call.operands for size in spec.shape), len(symbols)):
        products |= {(place, 1), (place, symbols[max(size, 1)])}
    strides = []
    for dim in sorted(range(len(output.shape)), key=lambda dim: (output.stride[dim], output.shape[dim] > 1)):
        fitting = tuple(p for p in products if values[p[0]] * values[p[1]] == output.stride[dim])
        if not fitting:
            return None
        strides.append((dim, fitting))
        products.add((len(values), symbols[max(output.shape[dim], 1)]))
        values.append(output.stride[dim])
    return Recipe(
        output.layout, output.dtype, tuple(symbols[size] for size in output.shape), tuple(strides), fields_of(output)
    )


def _invents_split_factor(call: OpCall, plan: OpPlan) -> bool:
    made = [spec.layout for spec in plan.outputs if spec] + [layout for layout in plan.targets if layout]
    return not _split_factors(made) <= _split_factors(spec.layout for spec in call.operands)


def _split_factors(layouts: Iterable[Layout]) -> set[int]:
    return {p.split_factor for layout in layouts for p in layout.placements if isinstance(p, StridedShard)}
