"""Lookups in a sharded table. torch caches one mask for all equal calls, and raises if two results need it at once."""

import dataclasses
from typing import Any

from .. import _torch
from .._torch import DTensorSpec, decisions
from . import kinds
from .decisions import Decision, Handled, Remedy

_MOST_KEPT = 64  # a result that is dropped before it is reduced holds its mask for good


class _WithFreeMask:
    """Masks are used again, since each is another placement to torch's caches and to ours."""

    def __init__(self, sharding: decisions.OutputSharding, masks: list[Any]) -> None:
        self._choices = [(sharding, masks)]

    def __call__(self, op: _torch.Op, args: Any, kwargs: Any) -> Any:
        sharding = next((one for one, masks in self._choices if not _torch.any_mask_in_use(masks)), None)
        if sharding is None:
            sharding, masks = _with_new_masks(*self._choices[0])
            self._choices[_MOST_KEPT - 1 :] = []
            self._choices.append((sharding, masks))
            kinds.note(kinds.Kind.SHARED_MASK, op)
        result = decisions.run_as_decided(op, args, decisions.describe_call(op, args, kwargs), sharding)
        return _masked_now(result) if decisions.is_tracing() else result


def _masked_now(result: Any) -> Any:
    """As an ordinary partial sum, since a traced mask cannot leave its graph."""
    spec, local = _torch.spec_of(result), _torch.local_of(result)
    for mask in _masks_in([spec]):
        mask.mask_buffer.apply_mask(local)
        mask.mask_buffer.release_mask()
    placements = [_torch.Partial() if type(one) is _torch.MaskPartial else one for one in spec.placements]
    return decisions.wrap(local, decisions.placed(spec, placements))


def review(decision: Decision) -> Remedy:
    masks = _masks_in(decision.results)
    if not masks or _masks_in(decision.given):
        return None
    return Handled(kinds.Kind.SHARED_MASK, _WithFreeMask(decision.sharding, masks), can_be_replayed=True)


def _masks_in(specs: list[DTensorSpec]) -> list[Any]:
    return [placement for spec in specs for placement in spec.placements if type(placement) is _torch.MaskPartial]


def _with_new_masks(sharding: decisions.OutputSharding, masks: list[Any]) -> tuple[Any, list[Any]]:
    new = {mask: _torch.MaskPartial(offset_shape=mask.offset_shape, offset_dim=mask.offset_dim) for mask in masks}

    def replaced(spec: DTensorSpec) -> DTensorSpec:
        return decisions.placed(spec, [new.get(placement, placement) for placement in spec.placements])

    wanted: Any = sharding.redistribute_schema
    wanted = decisions.with_specs(wanted, [replaced(spec) for spec in decisions.specs_in(wanted.args_schema)])
    results = decisions.tree_map_only(DTensorSpec, replaced, sharding.output_spec)
    return dataclasses.replace(sharding, output_spec=results, redistribute_schema=wanted), list(new.values())
