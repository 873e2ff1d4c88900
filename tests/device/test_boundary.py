"""The boundary and its collectives, with backward on the device's thread."""

import functools
import itertools

import pytest
import torch
import torch.distributed._functional_collectives as funcol
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from dtensor_dispatch._engine.collectives.steps import Steps
from support.devices import on_device
from support.dtensors import assert_equals_plain, put

LAYOUTS = (Replicate(), Shard(0), Shard(1), Partial())


def threads_of(log, start):
    return {thread for what, thread, *_ in log if what.startswith(start)}


@on_device
def test_every_redistribution(device, mesh):
    def run(shape, source, target, async_op):
        x = put(device.randn(*shape), mesh, source).requires_grad_()
        local = x.redistribute(mesh, [target], async_op=async_op).to_local()
        local.sin().sum().backward()
        return local, x.grad

    log = []
    even, uneven, with_an_empty_shard = (8, 4), (5, 7), (1, 9)
    for shape, async_op in [(even, True), (uneven, False), (uneven, True), (with_an_empty_shard, False)]:
        for source, target in itertools.permutations(LAYOUTS, 2):
            if not target.is_partial():
                log += device.assert_as_stock(functools.partial(run, shape, source, target, async_op))
    if mesh.size() > 1:
        assert threads_of(log, "alltoall") == threads_of(log, "wait") == {"caller", "device thread"}


@on_device
def test_the_all_to_all_moves_the_right_values(device, mesh):
    for shape in [(4, 6, 2), (5, 3, 7)]:
        whole = device.randn(*shape)
        for source, target in itertools.permutations(range(3), 2):
            x = put(whole.mT.contiguous(), mesh, Shard((0, 2, 1)[source])).mT  # so that it is not contiguous
            move = functools.partial(x.redistribute, mesh, [Shard(target)])
            device.assert_as_stock(move)
            if device.has_peers:
                assert_equals_plain(move(), whole)


@on_device
def test_ops_that_redistribute_and_casts_on_the_way(device, mesh):
    def run():
        local = device.randn(3, 8).requires_grad_()
        rows, columns = DTensor.from_local(local, mesh, [Shard(0)]), put(device.randn(8, 8), mesh, Shard(1))
        product = (rows @ columns).softmax(0)
        half = product.redistribute(mesh, [Replicate()], forward_dtype=torch.bfloat16, backward_dtype=torch.float32)
        total = half.to_local(grad_placements=[Partial()]).float().sum() + rows.sum(0).full_tensor().square().sum()
        total.backward()
        return total, local.grad

    device.assert_as_stock(run)


@on_device
def test_a_collective_is_waited_for_only_when_its_result_is_used(device, mesh):
    def run():
        x = device.randn(4, 8)
        device.keep_busy()
        reduced = funcol.all_reduce(x * 2, "sum", mesh)  # which has peers to wait for even on one NCCL rank
        wrapped = DTensor.from_local(reduced.view(8, 4), mesh, [Replicate()]).t()
        device.note("other work")
        return (wrapped + 1).to_local()

    events = [what for what, *_ in device.assert_as_stock(run)]
    assert events.index("other work") < events.index("wait for a collective")


@on_device
def test_tensors_move_between_the_host_and_the_device(device, mesh):
    def run():
        on_host = torch.randn(2, 4, requires_grad=True)
        x = DTensor.from_local(on_host, mesh, [Shard(0)])
        scaled = x * torch.tensor(3.0)  # a scalar on the host
        scaled.to_local().sum().backward()
        return on_host.grad, scaled, scaled.cpu(), scaled.cpu().to(device.type), scaled.cpu().device, scaled.device

    device.assert_as_stock(run, may_fall_back=["from_local"])


def forward_on_a_side_stream(device, mesh):
    """Autograd runs each node's backward on the stream of its forward, and makes streams wait for each other."""
    main, side = device.module.current_stream(), device.module.Stream()

    def run():
        local = device.randn(4, 8).requires_grad_()
        terms = DTensor.from_local(local * 2, mesh, [Partial()])
        side.wait_stream(main)
        with device.module.stream(side):
            device.keep_busy()
            rows = (terms * 3).redistribute(mesh, [Shard(0)]).cos()
            columns = rows.redistribute(mesh, [Shard(1)], async_op=True).to_local().exp()
            columns.register_hook(lambda _: device.keep_busy())
        main.wait_stream(side)
        columns.record_stream(main)
        (columns.sum() + rows.to_local().sum()).backward()
        return columns, local.grad

    return run


@on_device
def test_side_streams(device, mesh):
    log = device.assert_as_stock(forward_on_a_side_stream(device, mesh))
    if mesh.size() > 1:
        assert [entry[1:] for entry in log if "alltoall" in entry[0]] == [("caller", 1), ("device thread", 1)]
    if not device.is_real:
        assert {("stream wait", "device thread", 1, 0), ("record_stream", "device thread", 1)} <= set(log)


@on_device
def test_a_collective_on_the_wrong_stream_is_caught(device, mesh):
    stray, add_step = device.module.Stream(), Steps._add

    @torch.library.custom_op("planted::all_to_all", mutates_args=())
    def on_the_wrong_stream(x: torch.Tensor, gather_dim: int, shard_dim: int, group: str) -> torch.Tensor:
        device.module.synchronize()  # the values stay right
        with device.module.stream(stray):
            result = torch.ops._dtensor.shard_dim_alltoall(x, gather_dim, shard_dim, group)
        device.module.synchronize()
        return result

    def add_planted_step(steps, op, *arguments, **kind):
        add_step(steps, torch.ops.planted.all_to_all.default if "alltoall" in op.name() else op, *arguments, **kind)

    Steps._add = add_planted_step
    run = forward_on_a_side_stream(device, mesh)
    if mesh.size() == 1:  # nothing moves, so the fault is never reached
        device.assert_as_stock(run)
    else:
        with pytest.raises(AssertionError, match=r"\+\('alltoall.*'caller', 2\)"):
            device.assert_as_stock(run)
