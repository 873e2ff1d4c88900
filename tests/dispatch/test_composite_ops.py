"""linear, matmul and the norms as one plan and one autograd node."""

import contextlib
import gc
import itertools
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._utils import ExplicitRedistributionContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import dtensor_dispatch
from dtensor_dispatch._planning import verify
from dtensor_dispatch._planning.composite import formulas
from dtensor_dispatch._planning.records import OpPlan
from dtensor_dispatch._runtime.stats import all_counters
from support.dtensors import RELEASE, layouts, on_stock, put
from support.fused import (
    NODE,
    TIMES,
    assert_all_whole,
    assert_same_as_stock,
    hits,
    node_names,
    numbers,
    python_calls,
    reasons_taken_apart,
    same_as_stock,
)
from support.ranks import on_ranks

aten = torch.ops.aten
R = Replicate()


def layer_norm(x, *parameters):
    return F.layer_norm(x, x.shape[-1:], *parameters)


def rms_norm(x, *parameters):
    return F.rms_norm(x, x.shape[-1:], *parameters)


PRODUCTS = [
    *((F.linear, (x, (4, 6), *bias)) for x in [(4, 6), (2, 4, 6), (2, 2, 4, 6)] for bias in [(), ((4,),)]),
    (F.linear, ((6,), (4, 6), (4,))),
    *(
        (torch.matmul, shapes)
        for shapes in [
            ((6,), (6,)),
            ((4, 6), (6,)),
            ((4, 6), (6, 4)),
            ((2, 4, 6), (6,)),
            ((6,), (2, 6, 4)),
            ((2, 4, 6), (6, 4)),
            ((4, 6), (2, 6, 4)),
            ((2, 4, 6), (2, 6, 4)),
            ((2, 4, 6), (1, 6, 4)),
            ((2, 2, 4, 6), (2, 6, 4)),
        ]
    ),
]
LAYER_NORMS = [(layer_norm, ((2, 4, 6), *[(6,)] * count)) for count in range(3)]
RMS_NORMS = [(rms_norm, ((2, 4, 6), *[(6,)] * count)) for count in range(2)]


def each(calls):
    return pytest.mark.parametrize(("op", "shapes"), calls, ids=lambda value: getattr(value, "__name__", str(value)))


def replicated(mesh, shapes, grad=True):
    return [put(numbers(*shape, seed=i), mesh, R).requires_grad_(grad) for i, shape in enumerate(shapes)]


def with_gradients(op, inputs):
    result = op(*inputs)
    wanted = [x for x in inputs if x.requires_grad]
    return result, torch.autograd.grad(result, wanted, put(numbers(*result.shape), result.device_mesh, R))


def column_parallel(mesh, rows=4):
    """An input, and a weight that is sharded by rows."""
    return put(numbers(2, rows, 6), mesh, R).requires_grad_(), put(numbers(4, 6), mesh, Shard(0)).requires_grad_()


def warm(run):
    for _ in range(TIMES):
        run()
    dtensor_dispatch.reset_stats()


@each(PRODUCTS + LAYER_NORMS)
def test_a_call_is_one_hit_and_one_node_with_stocks_gradients(line, op, shapes):
    inputs = replicated(line, shapes)
    assert_same_as_stock(lambda: with_gradients(op, inputs))
    assert_all_whole()
    result = op(*inputs)
    grad = put(numbers(*result.shape), line, R)
    assert node_names(result) == [NODE]
    dtensor_dispatch.reset_stats()
    torch.autograd.grad(op(*inputs), inputs, grad)
    assert hits() == {f"aten.{op.__name__}.default": 1, "composite backward": 1}


@each(PRODUCTS + LAYER_NORMS + RMS_NORMS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_a_hit_runs_no_python(line, op, shapes, mode):
    with mode():
        inputs = replicated(line, shapes, grad=False)
        assert_same_as_stock(lambda: op(*inputs))
        assert hits() == {f"aten.{op.__name__}.default": 1}
        called = python_calls(lambda: op(*inputs))
    assert set(called) <= {"layer_norm", "rms_norm", "__get__"}  # F's own, and its read of a cuDNN switch


def test_a_vector_times_a_matrix_gives_what_plain_tensors_give(line):
    """Stock's result keeps the shape that it had before `squeeze_`."""
    inputs = replicated(line, [(6,), (6, 4)])
    plain = [x.to_local().detach().requires_grad_() for x in inputs]
    expected = torch.autograd.grad(torch.matmul(*plain), plain, numbers(4))
    with dtensor_dispatch.enabled(verify=True):
        for _ in range(TIMES):
            result, grads = with_gradients(torch.matmul, inputs)
            assert torch.equal(result.to_local(), torch.matmul(*plain)) and result.shape == (4,)
            assert all(torch.equal(grad.to_local(), other) for grad, other in zip(grads, expected, strict=True))
    assert node_names(result) == [NODE]


def test_a_warm_backward_runs_no_python_of_ours(line):
    x, w = column_parallel(line)
    grad = put(numbers(2, 4, 4), line, Shard(2))
    warm(lambda: torch.autograd.grad(F.linear(x, w), (x, w), grad))
    node = F.linear(x, w).grad_fn
    with torch.no_grad():
        assert python_calls(lambda: node(grad)) == []


@on_ranks((2,), (3,), (2, 2))
def test_random_layouts_strides_and_gradients_match_stock(mesh):
    dtensor_dispatch.enable(strict=True)
    chance, compared, whole = random.Random(mesh.size()), 0, 0

    def anywhere(shape, seed):
        order = chance.sample(range(len(shape)), len(shape)) if chance.random() < 0.3 else list(range(len(shape)))
        placements = chance.choice(layouts(mesh, len(shape)))
        stored = put(numbers(*(shape[dim] for dim in order), seed=seed), mesh, *placements)
        return stored.permute([order.index(dim) for dim in range(len(shape))]).detach()

    count = 60 if mesh.ndim == 1 else 15
    for case in range(count):
        op, shapes = chance.choice(PRODUCTS + LAYER_NORMS + RMS_NORMS)
        shapes = [tuple(size * 3 // 2 if mesh.size() == 3 and size == 2 else size for size in one) for one in shapes]
        inputs = [anywhere(shape, case).requires_grad_(chance.random() < 0.7) for shape in shapes]
        grad = anywhere(tuple(op(*map(torch.empty, shapes)).shape), case)
        wanted = [x for x in inputs if x.requires_grad and chance.random() < 0.9]
        autocast, checkpointed = chance.random() < 0.15, chance.random() < 0.1

        def run(op=op, inputs=inputs, grad=grad, wanted=wanted, autocast=autocast, checkpointed=checkpointed):
            with torch.autocast("cpu", enabled=autocast):
                result = checkpoint(op, *inputs, use_reentrant=False) if checkpointed else op(*inputs)
            return result, wanted and torch.autograd.grad(result, wanted, grad)

        compared += same_as_stock(run, note=(case, op, inputs, grad)) is None
        whole += "composite backward" in hits() and not reasons_taken_apart()
    assert compared > count // 2 and whole > count // 5, (compared, whole)


@on_ranks(2)
def test_a_double_backward_has_stocks_bits(mesh):
    dtensor_dispatch.enable(strict=True)
    for op, shapes in PRODUCTS + LAYER_NORMS[:1]:
        leaves = replicated(mesh, shapes)

        def run(op=op, leaves=leaves):
            inputs = [x * 1.5 for x in leaves]
            result = op(*inputs)
            first = torch.autograd.grad((result * result).sum(), inputs, create_graph=True)
            total = sum((grad * grad).sum() for grad in first) + (result * 0.3).sum() + (inputs[0] * 0.7).sum()
            return first, torch.autograd.grad(total, leaves)

        raised = same_as_stock(run, note=(op, shapes))
        assert raised is None or op is layer_norm
        assert "double backward" in reasons_taken_apart()


@pytest.mark.parametrize("together", [True, False])
def test_a_penalty_on_the_gradient_with_a_shared_weight(line, together):
    """Its backward must reach the weight without running the forward's nodes, and add the terms in stock's order."""

    def run():
        (x, w, bias), hooked = replicated(line, [(2, 4, 6), (6, 6), (6,)]), []
        result = x
        for depth in range(3):
            result = F.linear(result, w, bias)
            result.register_hook(lambda grad, depth=depth: hooked.append((depth, grad is None)))
        loss = (result * result).sum()
        (first,) = torch.autograd.grad(result.sum(), x, create_graph=True)
        penalty = (first * first).sum()
        for total in [penalty + loss] if together else [penalty, loss]:
            total.backward()
        return x.grad, w.grad, bias.grad, hooked

    assert_same_as_stock(run)
    assert hits()["aten.linear.default"] == 3


@on_ranks(2)
def test_writing_to_a_result_that_is_a_view_on_stock(mesh):
    dtensor_dispatch.enable(strict=True)
    for used_before, frozen in itertools.product([False, True], repeat=2):
        x, w = column_parallel(mesh)
        bias, term = put(numbers(4), mesh, Shard(0)).requires_grad_(), put(numbers(2, 4, 4), mesh, R).requires_grad_()
        inputs = [one.requires_grad_(not frozen) for one in (x, w, bias)]

        def run(inputs=inputs, term=term, used_before=used_before, frozen=frozen):
            result = F.linear(*inputs)
            other = (result * 3).sum() if used_before else 0
            total = result.add_(term).relu_().sum() + other
            return result._is_view(), torch.autograd.grad(total, [term] if frozen else [term, *inputs])

        assert_same_as_stock(run, note=(used_before, frozen))
        assert hits()["aten.linear.default"] == 1 and "aten.addmm.default" not in hits()


def test_a_backward_under_autocast_casts_between_the_parts(line):
    inputs = replicated(line, [(3, 2, 4, 6), (2, 6, 4)])

    def run():
        result = torch.matmul(*inputs)
        with torch.autocast("cpu"):
            return torch.autograd.grad(result, inputs, put(numbers(3, 2, 4, 4), line, R))

    assert_same_as_stock(run)
    assert "autocast" in reasons_taken_apart()


def test_a_saved_input_gives_the_local_tensor_that_it_has_by_then(line):
    def run():
        x, w = replicated(line, [(4, 6), (6, 4)])
        result = x @ w
        x._local_tensor = x._local_tensor * 2
        return torch.autograd.grad(result.sum(), w)

    assert_same_as_stock(run)
    assert hits()["composite backward"] == 1


def test_a_gradient_that_is_also_a_saved_input_leaves_no_tape(line):
    x, w = replicated(line, [(6, 6), (6, 6)])
    x, grads = x.detach(), [put(numbers(6, 6, seed=9), line, R)]
    with on_stock():
        (expected,) = torch.autograd.grad(x @ w, w, grads[0])
    for grad in (x, x, x, *grads):
        (got,) = torch.autograd.grad(x @ w, w, grad)
    assert torch.equal(got.to_local(), expected.to_local()) and "composite backward" in hits()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_local_tensors_with_other_strides_or_no_storage(line, mode):
    """The key has only the DTensors' strides, so what a tape knows of the local ones must be checked."""
    x, w = replicated(line, [(2, 4, 6), (4, 6)], grad=False)
    with mode():
        x = x * 1
        w = w * 1
        warm(lambda: F.linear(x, w))
        x._local_tensor = torch.cat([x._local_tensor] * 2)[2:]
        w._local_tensor = w._local_tensor.t().contiguous().t()
        assert torch.equal(F.linear(x, w).to_local(), F.linear(x._local_tensor, w._local_tensor))
        w = w.clone()
        w._local_tensor = w._local_tensor.contiguous()
        w._local_tensor.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="storage"):
            F.linear(x, w)
    assert hits()["aten.linear.default"] == 2


def test_compiled_autograd_tells_two_ops_of_the_same_shapes_apart(line):
    inputs, grad = replicated(line, [(6, 6), (6, 6)]), put(numbers(6, 6), line, R)
    torch._dynamo.reset()
    for op in (F.linear, torch.matmul):
        expected = torch.autograd.grad(op(*inputs), inputs, grad)
        result = op(*inputs)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"), dynamic=True):
            got = torch.autograd.grad(result, inputs, grad)
        assert node_names(result) == [NODE]
        assert all(torch.equal(one.to_local(), other.to_local()) for one, other in zip(got, expected, strict=True))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_autograd_traces_the_node(line, backend):
    x, w = column_parallel(line)
    bias, grad = put(numbers(4), line, Shard(0)).requires_grad_(), put(numbers(2, 4, 4), line, Shard(2))
    with on_stock():
        expected = torch.autograd.grad(F.linear(x, w, bias), (x, w, bias), grad)
    torch._dynamo.reset()
    for _ in range(2):
        F.linear(x, w, bias)
        result = F.linear(x, w, bias)
        assert node_names(result) == [NODE]
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend, fullgraph=True)):
            got = torch.autograd.grad(result, (x, w, bias), grad)
        for one, other in zip(got, expected, strict=True):
            assert one.placements == other.placements and torch.equal(one.to_local(), other.to_local())


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((str(func), [tuple(arg.shape) for arg in args if isinstance(arg, DTensor)]))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def dispatch_mode():
    with Watching() as mode:
        yield mode.seen


@contextlib.contextmanager
def profiler():
    seen = []
    with torch.profiler.profile() as profile:
        yield seen
    seen += [event.name for event in profile.events() if event.name in ("aten::mm", "aten::linear", "aten::matmul")]


@contextlib.contextmanager
def saved_tensor_hooks():
    seen = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append((type(x), x.shape)) or x, lambda x: x):
        yield seen


@contextlib.contextmanager
def custom_handler():
    seen, handlers = [], DTensor._op_dispatcher._custom_op_handlers

    def handle(op, args, kwargs):
        seen.append([arg.shape for arg in args])
        del handlers[op]
        try:
            return op(*args)
        finally:
            handlers[op] = handle

    handlers[aten.mm.default] = handle
    try:
        yield seen
    finally:
        del handlers[aten.mm.default]


@contextlib.contextmanager
def autograd_kernel():
    seen, stock = [], torch.library.get_kernel(aten.mm.default, "AutogradCPU")

    def kernel(keys, left, right):
        seen.append((left.shape, right.shape))
        return stock.call_boxed(keys, left, right)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm", kernel, "AutogradCPU", with_keyset=True)
        yield seen


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("observer", [dispatch_mode, profiler, saved_tensor_hooks, custom_handler, autograd_kernel])
@pytest.mark.parametrize("arrives", ["before the forward", "before the backward"])
def test_an_observer_that_comes_late_sees_what_it_sees_on_stock(line, observer, arrives):
    x, w = column_parallel(line)
    grad = put(numbers(2, 4, 4), line, Shard(2))

    def observed():
        result = F.linear(x, w) if arrives == "before the backward" else None
        with observer() as seen:
            torch.autograd.grad(F.linear(x, w) if result is None else result, (x, w), grad)
        return seen

    with on_stock():
        observed()  # which plans, with ops on fake tensors
        expected = observed()
    warm(lambda: torch.autograd.grad(F.linear(x, w), (x, w), grad))
    assert node_names(F.linear(x, w)) == [NODE]
    assert observed() == expected
    if (observer, arrives) != (saved_tensor_hooks, "before the backward"):
        assert expected and reasons_taken_apart()


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")
def test_anomaly_mode_names_the_part(line):
    x, w = column_parallel(line)
    warm(lambda: F.linear(x, w))
    with torch.autograd.detect_anomaly(check_nan=False):
        assert "MmBackward0" in node_names(F.linear(x, w))
    assert "anomaly" in reasons_taken_apart()


def test_an_explicit_redistribution_context_still_raises(line):
    x, w = put(numbers(2, 4, 6), line, Partial()), put(numbers(4, 6), line, Partial())
    warm(lambda: F.linear(x, w))
    with ExplicitRedistributionContext(strict=True), pytest.raises(RuntimeError, match="Implicit redistribution"):
        F.linear(x, w)


def test_a_redistribution_inside_is_reported(line):
    x, w = put(numbers(2, 4, 6), line, Partial()), put(numbers(4, 6), line, Partial())
    warm(lambda: F.linear(x, w))
    F.linear(x, w)
    counters = {one.name: one for one in all_counters()}
    assert hits() == {"aten.linear.default": 1} and sum(counters["aten.mm.default"].redistributions.values()) >= 1


def test_hooks_on_the_inputs_run_in_stocks_order(line):
    for shapes in [((2, 4, 6), (4, 6)), ((2, 4, 6), (4, 6), (4,)), ((4, 6), (4, 6), (4,))]:
        inputs, order = replicated(line, shapes), []
        for index, x in enumerate(inputs):
            x.register_post_accumulate_grad_hook(lambda _, index=index, order=order: order.append(index))

        def run(inputs=inputs, order=order):
            order.clear()
            F.linear(*inputs).sum().backward()
            return list(order)

        assert_same_as_stock(run, note=shapes)
        assert "composite backward" in hits()


@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_writing_to_an_input_raises_only_if_it_was_saved(line, written, frozen):
    def run():
        inputs = [(x * 1).detach() if i == frozen else x * 1 for i, x in enumerate(column_parallel(line))]
        result = F.linear(*inputs)
        with torch.no_grad():
            inputs[written].mul_(2)
        result.sum().backward()

    assert same_as_stock(run, values=False) is (RuntimeError if frozen in (None, written) else None)
    assert "aten.mm.default" not in hits()


def test_a_second_backward_needs_retain_graph(line):
    x, w = column_parallel(line)
    warm(lambda: F.linear(x, w).sum().backward())
    result = F.linear(x, w)
    first, second = (torch.autograd.grad(result.sum(), w, retain_graph=keep)[0] for keep in (True, False))
    assert node_names(result) == [NODE] and torch.equal(first.to_local(), second.to_local())
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(result.sum(), w)


def test_the_input_of_a_frozen_weight_is_not_kept(line):
    leaf, w = column_parallel(line)
    for frozen in (True, False):
        w.requires_grad_(not frozen)
        warm(lambda: F.linear(leaf * 1, w))
        x = leaf * 1
        storage = torch.multiprocessing.reductions.StorageWeakRef(x._local_tensor.untyped_storage())
        result = F.linear(x, w)
        del x
        assert node_names(result)[0] == NODE and storage.expired() == frozen
        result.sum().backward()
        assert storage.expired()


def test_a_new_shape_needs_no_plan_from_torch(line):
    def step(rows):
        x, w = column_parallel(line, rows)
        torch.autograd.grad(F.linear(x, w), (x, w), put(numbers(2, rows, 4), line, Shard(2)))

    warm(lambda: step(10))
    for _ in range(TIMES):
        step(14)
    assert_all_whole()
    assert node_names(F.linear(*column_parallel(line, 14))) == [NODE]


@pytest.mark.skipif(RELEASE < (2, 13), reason="torch leaks the specs that it plans with")
def test_the_plans_keep_no_mesh_alive(fake_world):
    mesh = DeviceMesh("cpu", list(range(8)), mesh_dim_names=("dropped",))
    warm(lambda mesh=mesh: with_gradients(F.linear, replicated(mesh, [(2, 4, 6), (4, 6)])))
    weak = weakref.ref(mesh)
    del mesh
    gc.collect()
    assert weak() is None and dtensor_dispatch.stats().size


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x, w: rms_norm(x), "only torch knows"),
        (lambda x, w: F.linear(w, w), "twice"),
        (lambda x, w: F.linear(x.to(torch.complex64), w.to(torch.complex64)), "only torch knows"),
    ],
)
def test_what_needs_torchs_nodes_is_taken_apart(line, call, reason):
    x, w = replicated(line, [(2, 4, 6), (4, 6)])
    assert_same_as_stock(lambda: call(x, w))
    assert reason in reasons_taken_apart() and not dtensor_dispatch.stats().fallbacks


def test_bad_input_raises_as_on_stock(line):
    x, w = column_parallel(line)
    warm(lambda: F.linear(x, w))
    with torch.inference_mode():
        inferred = put(numbers(8, 6), line, R)
    for bad in (x[..., :5], x.double(), x.to_local(), inferred):
        assert same_as_stock(lambda bad=bad: F.linear(bad, w)) is RuntimeError


@each(PRODUCTS + LAYER_NORMS)
def test_verify_holds_each_formula_against_torch(line, op, shapes):
    inputs = replicated(line, shapes)
    with dtensor_dispatch.enabled(verify=True):
        assert_same_as_stock(lambda: with_gradients(op, inputs))
        assert_all_whole()


def test_verify_finds_a_wrong_formula(line, monkeypatch):
    x, w = column_parallel(line)
    monkeypatch.setattr(formulas, "_is_column_major", lambda matrix: False)
    with dtensor_dispatch.enabled(verify=True):
        F.linear(x, w)
        with pytest.raises(dtensor_dispatch.PlanMismatch, match=r"backward of aten\.mm"):
            F.linear(x, w)


def test_verify_finds_a_stale_part(line, monkeypatch):
    x, w = column_parallel(line)
    with dtensor_dispatch.enabled(verify=True):
        F.linear(x, w)
        monkeypatch.setattr(verify, "ask_torch", lambda call: (OpPlan(decomposes=True), True))
        with pytest.raises(dtensor_dispatch.PlanMismatch, match=r"aten\.t"):
            F.linear(x, w)
