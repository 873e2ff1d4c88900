"""What an op's schema and sharding rule say about every call of it."""

import enum
from dataclasses import dataclass, field
from typing import Any

import torch

from . import _families, _torch


class Role(enum.IntEnum):
    """How an argument enters a plan's key."""

    BY_VALUE = 0
    BY_TYPE = 1
    EXPONENT = 2  # by type, but for the few values at which torch infers pow's strides another way
    DTYPE = 3  # by value; the dispatcher passes it as an integer


# Beside pointwise ops, those whose Scalar and float arguments only feed the arithmetic.
_PASSES_NUMBERS = _families.names("""
    addbmm addmm addmv baddbmm fill full_like new_full masked_fill rsub copy _fused_adam _fused_adamw _fused_sgd
    _fused_adagrad native_layer_norm _fused_rms_norm native_dropout_backward leaky_relu leaky_relu_backward
    elu_backward hardtanh_backward softplus_backward threshold floor_divide
""")
_NUMBER_TYPES = frozenset({"number", "float", "Tensor"})
_TENSOR_RESULTS = frozenset({"Tensor", "Optional[Tensor]", "List[Tensor]"})


@dataclass(frozen=True, eq=False)
class Signature:
    op: _torch.Op
    roles: tuple[Role, ...] = ()
    refusal: str | None = None
    written: tuple[int, ...] = ()  # arguments that the op writes to
    returned: tuple[int, ...] = ()  # for each result, the written argument that it is, or -1
    unversioned: tuple[int, ...] = ()  # written arguments whose version counters are ours to bump
    returns_one_new_tensor: bool = False
    elementwise_lists: bool = False
    is_view: bool = False
    shares_version: bool = False  # also true of composite views, such as chunk
    shares_storage: bool = False
    reshapes_in_place: bool = False
    family: _families.Family | None = None
    dispatch_rules: dict[type, Any] = field(default_factory=dict)  # torch's own table, which may change

    def decomposes_in_python(self) -> bool:
        return _torch.has_python_decomposition(self.op)


def signature(name: str, overload: str) -> Signature:
    namespace, _, base = name.partition("::")
    try:
        op = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
    except AttributeError:
        return Signature(None, refusal="the op has no Python name")
    arguments, results = _torch.schema_of(op).arguments, _torch.schema_of(op).returns
    written = tuple(i for i, argument in enumerate(arguments) if argument.alias_info and argument.alias_info.is_write)
    returned = tuple(next((i for i in written if _aliases(arguments[i], result)), -1) for result in results)
    aliases_first = bool(arguments and arguments[0].alias_info and 0 not in written and _is_tensor(arguments[0]))
    # Only torch's own rules for its own ops are known to ignore what the key leaves out.
    known = namespace == "aten" and not _torch.has_foreign_rule(op)
    has_rule = _torch.rule_module(op) is not None
    on_lists = base.startswith(("_foreach_", "_fused_")) and str(arguments[0].type) == "List[Tensor]"
    stem = base.removeprefix("_foreach_").removesuffix("_")
    pointwise = known and _is_pointwise(op, stem, on_lists)
    passes_numbers = known and has_rule and (pointwise or stem in _PASSES_NUMBERS)
    tracked = _torch.has_kernel(op, "ADInplaceOrView")
    return Signature(
        op,
        roles=tuple(_role(argument, stem, passes_numbers) for argument in arguments),
        refusal=_refusal(op, written, returned),
        written=written,
        returned=returned,
        unversioned=written if base.startswith("_foreach_") and not tracked else (),
        returns_one_new_tensor=returned == (-1,) and _is_tensor(results[0]),
        elementwise_lists=on_lists and known and has_rule,
        is_view=aliases_first and not _torch.has_kernel(op, "CompositeImplicitAutograd"),
        shares_version=aliases_first and tracked,
        shares_storage=aliases_first and any(_aliases(arguments[0], r) and _is_tensor(r) for r in results),
        reshapes_in_place=torch.Tag.inplace_view in op.tags,
        family=_families.family(op, stem, pointwise) if known else None,
        dispatch_rules=_torch.dispatch_rules(op),
    )


def _is_tensor(argument: Any) -> bool:
    return str(argument.type) == "Tensor"


def _aliases(argument: Any, result: Any) -> bool:
    return bool(result.alias_info and argument.alias_info.before_set & result.alias_info.before_set)


def _is_pointwise(op: _torch.Op, stem: str, on_lists: bool) -> bool:
    if not on_lists:
        return torch.Tag.pointwise in op.tags
    packet = getattr(torch.ops.aten, stem, None)
    # max names both a reduction and a pointwise op, and _foreach_max is the reduction.
    overloads = packet.overloads() if packet and stem != "max" else ()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def _role(argument: Any, stem: str, passes_numbers: bool) -> Role:
    kind = str(argument.real_type).removeprefix("Optional[").removeprefix("List[").rstrip("]")
    if kind == "ScalarType":
        return Role.DTYPE
    if not passes_numbers or kind not in _NUMBER_TYPES:
        return Role.BY_VALUE
    return Role.EXPONENT if stem == "pow" else Role.BY_TYPE


def _refusal(op: _torch.Op, written: tuple[int, ...], returned: tuple[int, ...]) -> str | None:
    arguments, results = _torch.schema_of(op).arguments, _torch.schema_of(op).returns
    if _torch.is_random(op):
        return "the op is random"
    if op is torch.ops.aten.equal.default:
        return "the op reduces its answer over all ranks"
    if any(not _is_tensor(arguments[i]) and (arguments[i].kwarg_only or i in returned) for i in written):
        return "the op writes its results to a list"
    if len(results) > 1 and any(str(result.type).startswith("List[") for result in results):
        return "the op returns a list among other results"
    if any("Tensor" in str(result.type) and str(result.type) not in _TENSOR_RESULTS for result in results):
        return "the op returns tensors in a nested container"
    return None
