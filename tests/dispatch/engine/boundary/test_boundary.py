import itertools
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import dtensor_dispatch
from support.dtensors import GRID, RELEASE, agrees_with_stock, assert_as_stock, collectives, put, replayed
from support.ranks import on_ranks


def round_trip(mesh, placement=Partial(), backward=torch.autograd.grad, **options):  # noqa: B008
    local = (GRID + mesh.get_local_rank()).requires_grad_()
    x = DTensor.from_local(local, mesh, [placement], **options.get("wrap", {}))
    moved = x.redistribute(mesh, [Shard(-1)], **options.get("move", {}))
    result = moved.to_local(**options.get("unwrap", {}))
    return x, moved, result, backward((result * result).sum(), local)


def test_to_local_without_grad_is_the_shard_itself(line):
    x = put(GRID, line, Shard(0)).requires_grad_()
    with torch.no_grad(), replayed():
        assert x.to_local() is x._local_tensor
    assert x.to_local().grad_fn.name() == "_ToTorchTensorBackward"


def test_the_local_tensor_of_a_parameter_is_one_from_torch_2_13(line):
    parameter = torch.nn.Parameter(put(GRID, line, Shard(0)))
    for grad in (True, False):
        with torch.set_grad_enabled(grad):
            assert isinstance(parameter.to_local(), torch.nn.Parameter) is (RELEASE >= (2, 13))
            assert_as_stock(lambda: [isinstance(local := parameter.to_local(), torch.nn.Parameter), local])
    assert not isinstance(parameter._local_tensor, torch.nn.Parameter)


def test_a_hit_runs_no_python_forward_or_backward(line):
    round_trip(line, move={"async_op": True})
    files = set()
    with replayed():
        sys.setprofile(lambda frame, event, _: event == "call" and files.add(frame.f_code.co_filename))
        round_trip(line, move={"async_op": True})
        sys.setprofile(None)
    assert not [file for file in files if "dtensor_" in file or "distributed/tensor" in file or "_coll" in file]


@on_ranks(2)
def test_every_argument_keeps_its_meaning(mesh):
    dtensor_dispatch.enable(strict=True)
    wraps = [{}, {"grad_placements": [Partial()]}, {"run_check": True}]
    moves = [{}, {"async_op": True}, {"forward_dtype": torch.bfloat16}, {"backward_dtype": torch.float64}]
    unwraps = [{}, {"grad_placements": [Shard(1)]}]
    for placement, wrap, move, unwrap in itertools.product([Partial(), Replicate(), Shard(0)], wraps, moves, unwraps):
        options = {"wrap": wrap, "move": move, "unwrap": unwrap}
        raised = agrees_with_stock(lambda: round_trip(mesh, placement, **options), note=(placement, options))  # noqa: B023
        if "grad_placements" in wrap and RELEASE < (2, 12):  # torch 2.11 has no such argument
            assert raised is TypeError
        else:  # not every torch can make a sharded gradient partial
            assert not raised or (placement.is_shard() and "grad_placements" in wrap), (placement, options)

    def uneven():
        local = GRID[: 2 - dist.get_rank()].t().clone().requires_grad_()
        whole = DTensor.from_local(local, mesh, [Shard(1)], shape=torch.Size([4, 3]), stride=(1, 4))
        full = whole.full_tensor(grad_placements=[Partial()])
        return whole, full, torch.autograd.grad(full.t().exp().sum(), local)

    assert_as_stock(uneven)


@on_ranks(2)
def test_double_backward_hooks_and_compiled_autograd(mesh):
    dtensor_dispatch.enable(strict=True, skip_corrections="lost_graph")

    def twice(loss, local):
        [grad] = torch.autograd.grad(loss, local, create_graph=True)
        return grad, torch.autograd.grad(grad.pow(2).sum(), local)

    def hooked(loss, local):
        node = loss.grad_fn.next_functions[0][0].next_functions[0][0]
        node.register_prehook(lambda grads: (grads[0] * 2,))
        node.next_functions[0][0].register_hook(lambda results, grads: (results[0] * 3,))
        return torch.autograd.grad(loss, local)

    def compiled(loss, local):
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        return local.grad + 0

    cut = RuntimeError if RELEASE < (2, 12) else None  # torch 2.11 records no graph in the boundary's backward
    assert_as_stock(lambda: round_trip(mesh, backward=twice), raises=cut)
    assert_as_stock(lambda: round_trip(mesh, backward=hooked))
    for placement in (Partial(), Shard(0), Partial()):
        expected = round_trip(mesh, placement)[-1][0]
        assert torch.equal(round_trip(mesh, placement, compiled)[-1], expected)


def test_a_missing_gradient_of_to_local_is_treated_as_on_stock(line):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    x = put(GRID, line, Shard(0)).requires_grad_()
    assert_as_stock(lambda: torch.autograd.grad(Stop.apply(x.to_local()).sum(), x, allow_unused=True))
    assert not dtensor_dispatch.stats().fallbacks


def test_a_gradient_is_passed_on_as_on_stock(line):
    x = put(GRID, line, Shard(0)).requires_grad_()

    def run(requires_grad):
        local, whole = GRID[2:].clone(), put(GRID, line, Shard(0))
        [first] = torch.autograd.grad(x.to_local(), x, local.requires_grad_(requires_grad))
        [second] = torch.autograd.grad(x.redistribute(line, [Shard(0)]), x, whole.requires_grad_(requires_grad))
        return first, first._local_tensor is local, second

    assert_as_stock(lambda: run(False))
    assert not dtensor_dispatch.stats().fallbacks
    assert_as_stock(lambda: run(True))


def test_compiled_autograd_traces_a_saved_tensor_that_is_still_pending(line):
    local = GRID.clone().requires_grad_()
    x = DTensor.from_local(local, line, [Shard(0)]).redistribute(line, [Replicate()], async_op=True)
    loss = x.t().sin().to_local().sum()
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        loss.backward()
    assert local.grad.shape == local.shape


def test_writing_to_the_result_of_to_local_is_refused_as_on_stock(line):
    x = put(GRID, line, Shard(0)).requires_grad_()
    assert_as_stock(lambda: (x * 1).to_local().mul_(2), raises=RuntimeError)


def test_bad_arguments_raise_stocks_errors_before_any_collective(line, square):
    x = put(GRID, line, Shard(0))
    calls = [
        lambda: x.redistribute(line),
        lambda: x.redistribute(line, [Partial("max")]),
        lambda: x.redistribute(square, [Replicate(), Replicate()]),
        lambda: x.redistribute(line, ["R"]),
        lambda: x.redistribute(line, [Replicate()], forward_dtype="half"),
        lambda: x.to_local([Replicate()]),
        lambda: DTensor.from_local(x, line),
        lambda: DTensor.from_local(None, line),
        lambda: DTensor.from_local(GRID, line, [Shard(2)]),
        lambda: DTensor.from_local(GRID, line, [Shard(0)], shape=(8, 4)),
        lambda: DTensor.from_local(GRID, line, [Shard(0)], shape=(2**70, 4), stride=(4, 1)),
        lambda: DTensor.from_local(GRID, square, [Partial(), Partial("max")]),
    ]
    for call in calls:
        assert_as_stock(call, raises=Exception)
        with collectives() as issued, pytest.raises(Exception):  # noqa: B017
            call()
        assert not issued
    assert not [reason for _, reason in dtensor_dispatch.stats().fallbacks if "a bug" in reason]


@on_ranks(2)
def test_an_async_collective_is_waited_for_at_first_use(mesh):
    dtensor_dispatch.enable(strict=True)
    store, x = dist.distributed_c10d._get_default_store(), put(GRID, mesh, Partial())
    if dist.get_rank() == 1:
        store.wait(["rank 0 did not block"])
    with replayed(misses=None):
        pending = x.redistribute(mesh, [Replicate()], async_op=True).t().to_local().t().view(16)
        store.set("rank 0 did not block", "")
        assert type(pending) is AsyncCollectiveTensor and not pending.completed
        assert torch.equal(torch.cat([pending + 0, pending]), (2 * GRID + 1).view(16).repeat(2)) and pending.completed


@on_ranks(2)
def test_a_failed_collective_raises_and_leaves_us_sound(mesh):
    dtensor_dispatch.enable(strict=True)
    group = dist.new_group([0, 1])
    group.set_timeout(timedelta(seconds=1))
    x = put(GRID, dist.DeviceMesh.from_group(group, "cpu"), Partial()).requires_grad_()
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            x.full_tensor()
    assert torch.is_grad_enabled() and (x * 2).requires_grad
    with replayed(misses=None):
        assert torch.equal(put(GRID, mesh, Partial()).full_tensor(), 2 * GRID + 1)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@on_ranks(2)
def test_the_boundary_traces_whole_whenever_it_was_imported(mesh, backend):
    early = DTensor.from_local
    dtensor_dispatch.enable(strict=True)
    torch._dynamo.trace_rules.clear_lru_cache()

    def function(local):
        x = early(local, mesh, [Shard(0)]) + DTensor.from_local(local, mesh, placements=[Shard(0)], run_check=False)
        return (x * 2).redistribute(mesh, [Replicate()]).to_local() + x.full_tensor()

    for _ in range(2):
        local = GRID.chunk(2)[dist.get_rank()].clone().requires_grad_()
        result = torch.compile(function, backend=backend, fullgraph=True)(local)
        result.sum().backward()
        assert torch.equal(result, 6 * GRID) and torch.equal(local.grad, torch.full((2, 4), 6.0))
        dtensor_dispatch.disable()


def test_from_local_takes_the_current_mesh(line, square):
    def wrap():
        made = DTensor.from_local(GRID)
        return made, made.device_mesh.shape

    for mesh in (line, square):
        with square, mesh:
            assert_as_stock(wrap)
            with replayed():
                wrap()
    assert_as_stock(wrap, raises=RuntimeError)


@on_ranks(2)
def test_a_half_precision_norm_is_reduced_as_on_stock(mesh):
    dtensor_dispatch.enable(strict=True)
    for dtype in (torch.float16, torch.bfloat16):
        x = put((torch.randn(6, 4) * 70).to(dtype), mesh, Shard(0))  # whose squares add up to more than a half holds

        def normalise(x=x):
            return x / x.norm(), x.norm(dim=0).redistribute(mesh, [Shard(0)]), x.norm(3).full_tensor()

        assert_as_stock(normalise)
        with replayed():
            normalise()
