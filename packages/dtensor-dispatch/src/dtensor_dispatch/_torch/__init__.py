"""torch's private names that several parts use, and what differs between its versions. A feature has its own.

The native module is handed this module as it starts.
"""

# ruff: noqa: F401
import functools
import operator
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch._dynamo.external_utils import call_backward
from torch._library import simple_registry
from torch._library.utils import fill_defaults
from torch._prims_common import check_contiguous_sizes_strides
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._local_tensor import LocalTensor, LocalTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, _random
from torch.distributed.tensor import _api as tensor_api
from torch.distributed.tensor import _dispatch as op_dispatch
from torch.distributed.tensor import _redistribute as redistribution
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._op_schema import OpSchema
from torch.distributed.tensor._ops._math_ops import _NormPartial as NormPartial
from torch.distributed.tensor._utils import ExplicitRedistributionContext, assert_no_mixed_partial_types
from torch.distributed.tensor.placement_types import Placement
from torch.distributed.tensor.placement_types import _MaskPartial as MaskPartial
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.utils._debug_mode import DebugMode
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

Op: TypeAlias = torch._ops.OpOverload
Function: TypeAlias = Callable[..., Any]

RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])

# What stock does only from some release on. A replay does the same.
FROM_LOCAL_TAKES_GRAD_PLACEMENTS = RELEASE >= (2, 12)
TO_LOCAL_BACKWARD_CALLS_FROM_LOCAL = RELEASE >= (2, 12)  # before, it wraps the gradient as it comes
REDISTRIBUTE_BACKWARD_IS_NESTED = RELEASE >= (2, 12)  # in an autograd function of its own
REDISTRIBUTE_KNOWS_STRIDED_SHARDS = RELEASE >= (2, 12)  # before, they count as no shards, and always encode an order
GATHER_STAYS_ASYNC_IN_A_VIEW = RELEASE >= (2, 12)  # before, one along any dimension but the first waits
RULES_MAY_REPLACE_THE_OP = RELEASE >= (2, 12)
GATHER_ENDS_CONTIGUOUS = RELEASE >= (2, 13)  # before, it may end as a view that leaves the padding out
TO_LOCAL_MARKS_PARAMETERS = RELEASE >= (2, 13)
DYNAMO_GUARDS_ON_DESCRIPTORS = RELEASE >= (2, 13)  # before, on what a lookup of a static method gives
TO_LOCAL_KEEPS_STRIDES = RELEASE >= (2, 14)  # in its gradient, when they fit it
MEAN_BACKWARD_DIVIDES_FIRST = RELEASE >= (2, 16)  # and then expands
REDUCES_NORMS_IN_FLOAT = RELEASE >= (2, 16)  # those in half precision
# And what it does in one release alone.
TO_LOCAL_FILLS_GRADIENT = RELEASE == (2, 11)  # a missing one becomes zeros
REDISTRIBUTE_IGNORES_BACKWARD_DTYPE = RELEASE == (2, 12)

# For `doctor` to say.
_LEAKS_SPECS = "it leaks the specs of each op that it plans, so their meshes stay alive, as they do on stock"
LIMITS = [_LEAKS_SPECS] * (RELEASE < (2, 13))

dispatcher: Any = DTensor._op_dispatcher
propagator: Any = dispatcher.sharding_propagator
explicit_redistribution: Any = ExplicitRedistributionContext._local
check: Any = torch._check  # of a condition on sizes, which a graph may have to leave until it runs
set_eval_frame: Any = torch._C._dynamo.eval_frame.set_eval_frame
eval_frame_callback: Any = torch._C._dynamo.eval_frame.get_eval_frame_callback  # None unless Dynamo is on
without_torch_function: Any = torch._C.DisableTorchFunction
torch_function_is_off: Any = torch._C._is_torch_function_all_disabled  # as it is while Dynamo checks guards
dynamo_thread_state: Any = torch._guards._TLS
collectives: Any = torch.ops._c10d_functional
shard_dim_alltoall: Any = torch.ops._dtensor.shard_dim_alltoall.default
wait_tensor: Op = collectives.wait_tensor.default
wrap_async: Op = collectives._wrap_tensor_autograd.default
mode_at: Any = torch._C._get_dispatch_stack_at
NOT_LOCAL_DATA = (FakeTensor, FunctionalTensor, LocalTensor, DTensor)  # torch's Python treats these differently
device_constructors = torch.utils._device._device_constructors
no_torch_function = torch._C._disabled_torch_function_impl
MODES_THAT_TORCH_ASKS = (DebugMode, LocalTensorMode)  # its Python does more, or something else, under these
unscale_gradients: Op = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
unsafe_view: Op = torch.ops.aten._unsafe_view.default
spec_of, local_of = operator.attrgetter("_spec"), operator.attrgetter("_local_tensor")
schema_of: Callable[[Op], Any] = operator.attrgetter("_schema")
REPLICATE = Replicate()
COMPOSITE_KEY = torch._C.DispatchKey.CompositeImplicitAutograd
_LAYOUT_NAMES = ("strided", "sparse_coo", "sparse_csr", "_mkldnn", "sparse_csc", "sparse_bsr", "sparse_bsc", "jagged")
LAYOUTS = tuple(getattr(torch, name) for name in _LAYOUT_NAMES)  # in the order of their C++ enum

DTENSOR_SLOTS, ASYNC_TENSOR_SLOTS = ("_local_tensor", "_spec"), ("elem", "completed")
# The files from which an optimizer's step and clipping are run.
GRADIENT_READERS = tuple(sys.modules[f"torch.{name}"].__file__ for name in ("optim.optimizer", "nn.utils.clip_grad"))
FOREACH_PREFIX = "_foreach_"
RULE_TABLES = ("op_single_dim_strategy_funcs", "op_strategy_funcs", "op_to_rules")
SPEC_FIELDS = ("mesh", "placements", "tensor_meta", "shard_order", "use_strided_shard_as_shard_order", "_hash")

# The boundary functions that ours stand in front of, by name. _engine/boundary/entry.py fills this in.
stock_boundary: dict[str, Any] = {}
FromTorchTensor: Any = tensor_api._FromTorchTensor
ToTorchTensor: Any = tensor_api._ToTorchTensor
Redistribute: Any = redistribution.Redistribute
BOUNDARY_FUNCTIONS = [("from_local", FromTorchTensor), ("to_local", ToTorchTensor), ("redistribute", Redistribute)]
if REDISTRIBUTE_BACKWARD_IS_NESTED:
    BOUNDARY_FUNCTIONS.append(("redistribute", redistribution.NestedRedistribute))


class StockContext:
    """What torch's own backward expects as `ctx`, for the calls that are left to it."""

    def __init__(self, function: Any, **saved: Any) -> None:
        self._forward_cls = function
        vars(self).update(saved)

    def run_backward(self, grad: torch.Tensor) -> Any:
        return self._forward_cls.backward(self, grad)[0]


def backward_dtypes(transfer: torch.dtype, result: torch.dtype) -> dict[str, torch.dtype]:
    """As attributes of the `ctx` of `Redistribute`."""
    if RELEASE >= (2, 13):
        return {"bwd_op_dtype": transfer, "bwd_out_dtype": result}
    return {"backward_dtype": transfer, "original_dtype": result}


def unwrap_on_stock(dtensor: DTensor, grad_placements: Any) -> Any:
    """The last step of torch's `full_tensor`."""
    return tensor_api._ToTorchTensor.apply(dtensor, grad_placements)


def trace_like_stock_from_local(ours: Callable[..., Any], stock: Callable[..., Any]) -> None:
    """Dynamo 2.11 traces `from_local` with a handler, in a table that it makes once from what `DTensor` has then."""
    if RELEASE == (2, 11):
        from torch._dynamo.variables.torch import TorchInGraphFunctionVariable as Variable

        @functools.cache
        def get_handlers(make: Any = Variable._get_handlers) -> Any:  # not now, since making it asks CUDA for devices
            handlers = make()
            return {**handlers, **dict.fromkeys((ours, stock), handlers.get(stock) or handlers.get(ours))}

        Variable._get_handlers = staticmethod(get_handlers)  # type: ignore[method-assign, assignment]


def arguments_of(op: Op, args: Any, kwargs: Any) -> dict[str, Any]:
    """By name, in the schema's order, with its defaults for those that are not given."""
    schema = op._schema
    positional, keywords = fill_defaults(schema, args, kwargs)
    return dict(zip((one.name for one in schema.arguments), positional, strict=False), **keywords | kwargs)


def all_op_names() -> list[str]:
    return list(torch._C._dispatch_get_all_op_names())


def has_kernel(op: Op, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def dispatch_rules(op: Op) -> dict[type, Any]:
    """The op's rules from `torch.library.register_torch_dispatch`, by class. The dict is never replaced."""
    return simple_registry.singleton.find(op.__qualname__).torch_dispatch_rules._data


def node_class(function: Any) -> Any:
    """The class of the `ctx` of an autograd function, which is also its node in the graph."""
    return function._backward_cls


def works_on_lists(name: str) -> bool:
    """Whether an op of this name does the same to each place in its lists."""
    return name.startswith((FOREACH_PREFIX, "_fused_"))


def is_random(op: Op) -> bool:
    return op in dispatcher._random_ops


def _call(function: Callable[[Any], Any], argument: Any) -> Any:
    return function(argument)


# A warning is filtered by the module of the caller, which on stock is this one.
_call_from_dispatch = types.FunctionType(_call.__code__, vars(op_dispatch))


def tracks_random_ops(mesh: DeviceMesh) -> bool:
    """Whether torch has, or would now make, a tracker of the generator's offset. If not, it warns."""
    return bool(_random._rng_tracker or _call_from_dispatch(op_dispatch.is_rng_supported_mesh, mesh))  # type: ignore[attr-defined]


def group_size(name: str) -> int:
    return int(c10d._get_group_size_by_name(name))  # type: ignore[arg-type]


def current_mesh() -> DeviceMesh | None:
    meshes = device_mesh._mesh_resources
    return meshes.get_current_mesh() if meshes.mesh_stack else None


def functional_collectives() -> Iterator[Op]:
    for name in all_op_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace == "_c10d_functional":
            yield getattr(getattr(collectives, packet), overload or "default")


def sending_ops() -> Iterator[tuple[Op, str]]:
    """The functional ops that communicate, each with its kind of collective."""
    for op in (*functional_collectives(), shard_dim_alltoall):
        name = op.name().replace("alltoall", "all_to_all")
        if kind := re.search("all_reduce|all_gather|reduce_scatter|all_to_all|broadcast", name):
            yield op, kind[0]


def collectives_so_far() -> int:
    """Of every process group that this rank is in."""
    return sum(group._get_sequence_number_for_group() for group in c10d._world.pg_map)  # type: ignore[attr-defined]


def without_partials(placements: Any) -> tuple[Any, ...]:
    """Those of the tensor once it is reduced, and so of its gradient."""
    return tuple(REPLICATE if placement.is_partial() else placement for placement in placements)
