"""Running torch's own boundary, and our steps, on tensors with no data and with no communication, to compare them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ... import _torch
from ..._core import Layout, Opaque, Spec, bridge, local_shape
from ..._torch import decisions
from .. import specs
from ..collectives import redistribute, routes
from ..records import BoundaryPlan, RedistributePlan, Redistribution
from ..scope import planning
from .calls import BackwardCall, BoundaryCall, FromLocalCall, RedistributeCall

run_steps: Any = None  # the native module's, once that has started


class Outcome(NamedTuple):
    spec: Spec | str | None
    collectives: list[tuple[Any, ...]]  # each one's name, its input's shape and dtype, and its other arguments
    local_shape: tuple[int, ...] | None = None


class _Rehearsal(_torch.TorchDispatchMode):
    """Notes each collective, and makes up a result of the right shape."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.collectives: list[tuple[Any, ...]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (_torch.wait_tensor, _torch.wrap_async):
            return args[0]
        if op.namespace not in ("_c10d_functional", "_dtensor") or not isinstance(args[0], torch.Tensor):
            return op(*args, **(kwargs or {}))
        tensor, *settings, group = args
        name, shape, group = op.name().partition("::")[2], list(tensor.shape), getattr(group, "group_name", group)
        self.collectives.append((name, tuple(shape), tensor.dtype, *settings, group))
        if name == "all_gather_into_tensor":
            shape[:1] = [shape[0] * settings[0] if shape else settings[0]]
        elif name == "reduce_scatter_tensor":
            shape[0] //= settings[1]
        elif name == "shard_dim_alltoall":
            shape[settings[0]] *= _torch.group_size(group)
            shape[settings[1]] //= _torch.group_size(group)
        return tensor.new_empty(shape)


def of_redistribution(
    redistribution: Redistribution, mesh: _torch.DeviceMesh, plan: RedistributePlan
) -> tuple[Outcome, Outcome] | None:
    """Ours and torch's. None for a mask, which running would fill or use up."""
    if _has_mask(redistribution.source.layout, redistribution.target):
        return None
    local, ends = _empty_local(redistribution.source, mesh), routes.ends(redistribution, mesh)
    theirs = _rehearse(lambda: _torch.redistribution.redistribute_local_tensor(local, *ends))
    return _rehearse(lambda: run_steps(plan.steps, local)), theirs


def of_boundary(call: BoundaryCall, plan: BoundaryPlan) -> tuple[Outcome, Outcome] | None:
    """Ours and torch's. None for `to_local`, whose forward decides nothing."""
    if plan.redistribution is not None and _has_mask(plan.redistribution.target):
        return None
    if isinstance(call, FromLocalCall):  # it only makes a view
        from_local = _torch.stock_boundary["from_local"]
        theirs = _rehearse(
            lambda: from_local(call.local, call.mesh, call.placements, shape=call.shape, stride=call.stride)
        )
    elif isinstance(call, RedistributeCall) and not _has_mask(call.spec.layout):
        source = _wrapped(_empty_local(call.spec, call.mesh).to(call.local_dtype), call.spec, call.mesh)
        dtypes = {"forward_dtype": call.forward_dtype, "backward_dtype": call.backward_dtype}
        theirs = _rehearse(lambda: _torch.stock_boundary["redistribute"](source, call.mesh, call.placements, **dtypes))
    elif isinstance(call, BackwardCall) and (call.grad is None or not _has_mask(call.grad.layout)):
        local = torch.empty_strided(call.local.shape, call.local.stride(), dtype=call.local.dtype, device="meta")
        grad = local if call.grad is None else _wrapped(local, call.grad, call.mesh)
        theirs = _rehearse(lambda: call.backward.stock_context(call.mesh).run_backward(grad))
    else:
        return None
    ours = Outcome(plan.output, [])
    if plan.redistribution is not None:
        steps = redistribute.plan(plan.redistribution, call.mesh)[0]
        if steps.fallback_reason is not None:
            return None
        start = _empty_local(plan.redistribution.source, call.mesh)
        ours = ours._replace(collectives=_rehearse(lambda: run_steps(steps.steps, start)).collectives)
    return ours, theirs._replace(local_shape=None)


def _has_mask(*layouts: Layout) -> bool:
    placements = (one for layout in layouts for one in layout.placements if isinstance(one, Opaque))
    return _torch.MaskPartial in (type(bridge.placement_to_torch(one)) for one in placements)


def _empty_local(spec: Spec, mesh: _torch.DeviceMesh) -> torch.Tensor:
    shape = local_shape(redistribute.with_plain_partials(spec), mesh.get_coordinate() or ())
    return torch.empty(shape, dtype=bridge.dtype_to_torch(spec.dtype), device="meta")


def _wrapped(local: torch.Tensor, spec: Spec, mesh: _torch.DeviceMesh) -> _torch.DTensor:
    return decisions.wrap(local, specs.torch_spec(spec, mesh))


def _rehearse(run: Callable[[], Any]) -> Outcome:
    with planning(exhaustive=True), _Rehearsal() as rehearsal:
        result = run()
    spec = specs.identify(_torch.spec_of(result)) if isinstance(result, _torch.DTensor) else None
    return Outcome(spec, rehearsal.collectives, tuple(result.shape))
