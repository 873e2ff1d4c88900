"""The ops whose plans carry over to other sizes, and the sizes that each one works out.

A size reader is given a call's arguments. It returns every size that a result could have beside
those of the operands, and overwrites each size-like argument with the facts about it
that can change the plan. It returns None for a call that torch must judge.
"""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

from ... import _torch
from ..._core import Shard, StridedShard
from ..records import SizeReader

LONG_STACK = 8  # from this many inputs, ops/stacks.py plans it
_Reader = Callable[[list[Any]], list[int]]  # which raises Unclassed where a size reader returns None


class Unclassed(Exception):
    """The call belongs to no shape class."""


class Pinned(tuple[int, ...]):
    """Sizes that are in the class by value, because a strided shard's split factor comes from them."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def keeps_sizes(stem: str) -> bool:
    """Whether the op has shape classes without needing a size reader, as pointwise ops do."""
    return stem in _KEEPS_SIZES


def reader_for(op: _torch.Op, stem: str) -> SizeReader | None:
    reader = _find_reader([parameter.name for parameter in _torch.schema_of(op).arguments], stem)
    if reader is None:
        return None

    def read_sizes(arguments: list[Any]) -> list[int] | None:
        try:
            return reader(arguments)
        except Unclassed:
            return None

    return read_sizes


def _find_reader(parameters: list[str], stem: str) -> _Reader | None:
    if stem in _ATTENTION:
        return lambda arguments: _attention(arguments, parameters)
    if stem in _TAKES_SIZES:
        position = next((i for i, name in enumerate(parameters) if name in _SIZE_PARAMETERS), None)
        return None if position is None else lambda arguments: _given_sizes(arguments, position)
    reader, expected = _READERS.get(stem, (None, ""))
    return reader if parameters[1 : len(expected.split()) + 1] == expected.split() else None


def _given_sizes(arguments: list[Any], position: int) -> list[int]:
    sizes = arguments[position] if isinstance(arguments[position], list) else [arguments[position]]
    arguments[position] = tuple(min(size, 0) for size in sizes)
    return [size for size in sizes if size >= 0]


def _attention(arguments: list[Any], parameters: list[str]) -> list[int]:
    named = dict(zip(parameters, arguments, strict=True))
    query, key = named["query"].shape, named["key"].shape
    if len(query) != 4 or len(key) != 4 or named.get("return_debug_mask"):
        raise Unclassed
    # The kernels return two words of random state, and pad some results to these multiples.
    sizes = [2, -(-query[2] // 32) * 32, -(-key[2] // 16) * 16]
    for name in ("max_q", "max_k") if "max_q" in named else ():
        sizes += _given_sizes(arguments, parameters.index(name))
    # Which kernels apply, and how heads are grouped, depends on these by value.
    arguments.append((query[1], key[1], query[3], named["value"].shape[-1]))
    return sizes


def _reshape(arguments: list[Any]) -> list[int]:
    requested, arguments[1] = arguments[1], None
    return _reshape_to(arguments, requested)


def _reshape_to(arguments: list[Any], requested: list[int]) -> list[int]:
    source = arguments[0]
    count, known = math.prod(source.shape), math.prod(size for size in requested if size != -1)
    if count == 0 or known <= 0 or requested.count(-1) > 1:
        raise Unclassed
    target = [count // known if size == -1 else size for size in requested]
    if math.prod(target) != count or min(target, default=1) < 1:
        raise Unclassed
    # Dimensions regroup between the points where both shapes have covered the same number of elements.
    before = list(itertools.accumulate(source.shape, operator.mul, initial=1))
    after = list(itertools.accumulate(target, operator.mul, initial=1))
    cuts = sorted(set(before) & set(after))
    arguments.append((tuple([point in cuts for point in before]), tuple([point in cuts for point in after])))
    for placement in source.layout.placements:
        if isinstance(placement, StridedShard) or (isinstance(placement, Shard) and before[placement.dim] not in cuts):
            start = max(cut for cut in cuts if cut <= before[placement.dim])
            stop = min((cut for cut in cuts if cut > start), default=start)
            inside = ([point // start for point in side if start < point < stop] for side in (before, after))
            arguments.append(Pinned(itertools.chain(*inside)))
    return target + [stop // start for start, stop in itertools.pairwise(cuts)]


def _flatten(arguments: list[Any]) -> list[int]:
    shape, (first, last) = arguments[0].shape, arguments[1:3]
    _size(shape, first), _size(shape, last)
    return _reshape_to(arguments, [*shape[:first], -1, *shape[last % len(shape) + 1 :]])


def _unflatten(arguments: list[Any]) -> list[int]:
    shape, dim, sizes = arguments[0].shape, arguments[1], arguments[2]
    _size(shape, dim)
    arguments[2] = None
    return _reshape_to(arguments, [*shape[:dim], *sizes, *shape[dim % len(shape) + 1 :]])


def _size(shape: Any, dim: int) -> int:
    if not -len(shape) <= dim < len(shape):
        raise Unclassed
    return int(shape[dim])


def _window(arguments: list[Any], shape: Any, position: int) -> list[int]:
    dim, start, end, step = arguments[position : position + 4]
    if step != 1:
        raise Unclassed
    size = _size(shape, dim)
    for index, bound in ((position + 1, start), (position + 2, end)):
        arguments[index] = (
            None if bound is None else (bound < -size, bound <= -size, bound < 0, bound == 0, bound >= size)
        )
    return [len(range(size)[start:end])]


def _slice(arguments: list[Any]) -> list[int]:
    return _window(arguments, arguments[0].shape, 1)


def _slice_backward(arguments: list[Any]) -> list[int]:
    return _window(arguments, arguments[1], 2) + _given_sizes(arguments, 1)


def _index(arguments: list[Any], shape: Any, position: int) -> list[int]:
    size = _size(shape, arguments[position])
    if not -size <= arguments[position + 1] < size:
        raise Unclassed
    arguments[position + 1] = None
    return []


def _select(arguments: list[Any]) -> list[int]:
    return _index(arguments, arguments[0].shape, 1)


def _select_backward(arguments: list[Any]) -> list[int]:
    return _index(arguments, arguments[1], 2) + _given_sizes(arguments, 1)


def _narrow(arguments: list[Any]) -> list[int]:
    source, dim, start, length = arguments[:4]
    if not isinstance(start, int) or not 0 <= start <= start + length <= _size(source.shape, dim):
        raise Unclassed
    arguments[2:4] = start == 0, None
    return [length]


def _pieces(size: int, piece: int) -> tuple[int, list[int]]:
    if size == 0 or piece <= 0:
        raise Unclassed
    count = -(-size // piece)
    return count, [piece, size - piece * (count - 1)]


def _split(arguments: list[Any]) -> list[int]:
    size = _size(arguments[0].shape, arguments[2])
    if not isinstance(arguments[1], list):
        arguments[1], sizes = _pieces(size, arguments[1])
        return sizes
    if sum(arguments[1]) != size:
        raise Unclassed
    return _given_sizes(arguments, 1)


def _chunk(arguments: list[Any]) -> list[int]:
    size = _size(arguments[0].shape, arguments[2])
    count, sizes = _pieces(size, -(-size // max(arguments[1], 1)))
    arguments.append(count)
    return sizes


def _unbind(arguments: list[Any]) -> list[int]:
    arguments.append(_size(arguments[0].shape, arguments[1]))
    return []


def _cat(arguments: list[Any]) -> list[int]:
    return [sum(_size(spec.shape, arguments[1]) for spec in arguments[0] if spec.shape != (0,))]


def _stack(arguments: list[Any]) -> list[int]:
    if len(arguments[0]) >= LONG_STACK:
        raise Unclassed
    return [len(arguments[0])]


# Every size of a result is 0, 1 or a size of an operand, and sizes are only ever compared for equality.
_KEEPS_SIZES = names("""
    mm bmm addmm baddbmm addbmm mv addmv dot matmul linear
    sum mean prod amax amin max min var std var_mean std_mean logsumexp norm linalg_vector_norm cumsum nansum
    _softmax _log_softmax _safe_softmax softmax log_softmax _softmax_backward_data _log_softmax_backward_data
    nll_loss_forward nll_loss_backward mse_loss mse_loss_backward embedding index_select
    t mT transpose permute squeeze unsqueeze detach alias
    clone contiguous copy _to_copy to type_as fill zero empty_like zeros_like ones_like full_like tril triu
    masked_fill rsub floor_divide silu_backward gelu_backward leaky_relu leaky_relu_backward native_dropout_backward
    _local_scalar_dense _fused_adam _fused_adamw _fused_sgd _fused_adagrad
""")
_TAKES_SIZES = names("""
    expand new_empty new_zeros new_ones new_full embedding_dense_backward
    layer_norm native_layer_norm native_layer_norm_backward rms_norm _fused_rms_norm _fused_rms_norm_backward
""")
_ATTENTION = {"scaled_dot_product_attention"} | {
    f"_scaled_dot_product_{kernel}{direction}"
    for kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
    for direction in ("", "_backward")
}
_SIZE_PARAMETERS = names("size normalized_shape num_weights")
# Each with the parameters, after the first, that its reader expects.
_READERS: dict[str, tuple[_Reader, str]] = {
    "view": (_reshape, "size"),
    "_unsafe_view": (_reshape, "size"),
    "reshape": (_reshape, "shape"),
    "flatten": (_flatten, "start_dim end_dim"),
    "unflatten": (_unflatten, "dim sizes"),
    "slice": (_slice, "dim start end step"),
    "slice_backward": (_slice_backward, "input_sizes dim start end step"),
    "select": (_select, "dim index"),
    "select_backward": (_select_backward, "input_sizes dim index"),
    "narrow": (_narrow, "dim start length"),
    "split": (_split, "split_size dim"),
    "split_with_sizes": (_split, "split_sizes dim"),
    "chunk": (_chunk, "chunks dim"),
    "unbind": (_unbind, "dim"),
    "cat": (_cat, "dim"),
    "stack": (_stack, "dim"),
}
