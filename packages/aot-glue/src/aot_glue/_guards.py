"""The guard on a DTensor input: its layout, its dtype, and each global size that the graph treats as fixed.

Dynamo's own guard skips all global sizes. Two shapes can leave a rank the same shard, and
that rank would then reuse a graph with the other shape's sizes baked in.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

from ._torch_places import DTENSOR_GUARDS

# What the layout's guard implies about the DTensor's mesh, which Dynamo also guards as an input.
_MESH_GUARDS = ("TYPE_MATCH", "FAKE_SCRIPT_TYPE_MATCH", "OPAQUE_OBJ_GUARD_FN_MATCH", "DUPLICATE_INPUT")


def replace_dtensor_guards(trace: Any, notes: list[str]) -> None:
    """Call between tracing a graph and building its guards. If torch's guard has changed, it stays beside ours."""
    guards = trace.guards.inner
    on_specs = [guard for guard in guards if guard.create_fn_name() == "DTENSOR_SPEC_MATCH"]
    traced = {tracked.source: tracked.fake for tracked in trace.tracked_fakes}
    for guard in on_specs:
        fake = traced.get(guard.originating_source.base)
        dynamic = () if fake is None else tuple(dim for dim, size in enumerate(fake.shape) if not isinstance(size, int))
        guards.add(dataclasses.replace(guard, create_fn=_guard_builder(dynamic), _hash=None))
    if not on_specs or not DTENSOR_GUARDS.is_on(notes):
        return

    for guard in on_specs:
        guards.discard(guard)
    meshes = {f"{guard.originating_source.base.name}.device_mesh" for guard in on_specs}
    for guard in [guard for guard in guards if guard.name in meshes and guard.create_fn_name() in _MESH_GUARDS]:
        twin = getattr(guard.create_fn, "keywords", {}).get("source_b")
        if twin is None or twin.name in meshes:
            guards.discard(guard)


@functools.cache
def _guard_builder(dynamic: tuple[int, ...]) -> Callable[[Any, Any], None]:
    def DTENSOR_LAYOUT_MATCH(builder: Any, guard: Any) -> None:
        spec = builder.get(guard)
        sizes = ["?" if dim in dynamic else size for dim, size in enumerate(spec.shape)]
        description = f"{guard.name} is {spec.placements} on the same mesh, with the global shape {sizes}"
        builder.get_guard_manager(guard).add_lambda_guard(_check(spec, dynamic), [description], guard.user_stack)

    return DTENSOR_LAYOUT_MATCH


def _check(expected: Any, dynamic: tuple[int, ...]) -> Callable[[Any], bool]:
    from ._core import layout_from_torch

    layout, dtype, rank = layout_from_torch(expected), expected.tensor_meta.dtype, len(expected.shape)
    fixed = [(dim, size) for dim, size in enumerate(expected.shape) if dim not in dynamic]
    mesh, placements, order = weakref.ref(expected.mesh), expected.placements, expected.shard_order
    kinds, meta = list(map(type, placements)), expected.tensor_meta

    def check(spec: Any) -> bool:
        # Converting a spec takes microseconds, so first try whether it has the very parts of the traced one.
        same_parts = (
            spec.mesh is mesh()
            and spec.shard_order == order
            and (
                spec.placements is placements
                or (spec.placements == placements and [*map(type, spec.placements)] == kinds)
            )
        )
        if not same_parts and layout_from_torch(spec) is not layout:
            return False
        if spec.tensor_meta is meta:
            return True
        shape = spec.tensor_meta.shape
        if spec.tensor_meta.dtype is not dtype or len(shape) != rank:
            return False
        for dim, size in fixed:  # noqa: SIM110, a generator would cost more than the rest
            if shape[dim] != size:
                return False
        return True

    return check
