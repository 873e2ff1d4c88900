"""Inputs that a cache gets wrong if its key is incomplete. Plain tensors are the reference."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

import dtensor_dispatch
from support.dtensors import GRID, assert_equals_plain, put, replayed
from support.ranks import on_ranks


@on_ranks(2)
def test_a_number_is_not_replayed(mesh):
    dtensor_dispatch.enable(strict=True)
    with replayed(misses=None):
        for number in (3.0, -7.0, 0.5):
            assert_equals_plain(put(GRID, mesh, Shard(0)).sum() * number, GRID.sum() * number)
            assert_equals_plain(put(GRID, mesh, Shard(0)).sum().clamp(max=number), GRID.sum().clamp(max=number))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float16])
def test_a_numbers_type_is_in_the_key(line, dtype):
    x = put(GRID.to(dtype), line, Shard(0))
    for number in (1, 1.0, True, 1j):
        for result in (x * number, torch._foreach_mul([x], number)[0], torch._foreach_mul([x], [number])[0]):
            assert result._spec.tensor_meta.dtype == result.dtype == (GRID.to(dtype) * number).dtype


def test_keywords_and_the_default_dtype_are_in_the_key(line):
    x = put(GRID.long(), line, Shard(0))
    for dtype in (torch.float64, torch.float32):
        torch.set_default_dtype(dtype)
        assert x.sum(1, dtype=dtype)._spec.tensor_meta.dtype == (x / 2)._spec.tensor_meta.dtype == dtype
    for mode, dtype in ((None, torch.float32), ("floor", torch.int64)):
        assert x.div(2, rounding_mode=mode)._spec.tensor_meta.dtype == dtype


@on_ranks(2)
def test_an_equal_mesh_over_new_groups(mesh):
    dtensor_dispatch.enable(strict=True)
    for _ in range(3):
        group = dist.new_group([0, 1])
        fresh = DeviceMesh.from_group(group, "cpu")
        result = put(GRID, fresh, Shard(0)).softmax(0)
        assert result.device_mesh is fresh
        assert_equals_plain(result, GRID.softmax(0))
        dist.barrier()
        dist.destroy_process_group(group)


@on_ranks(2)
def test_an_in_place_change_leaves_siblings_alone(mesh):
    dtensor_dispatch.enable(strict=True)
    for placement in (Shard(1), Replicate()):
        x = put(GRID[:1], mesh, placement)
        changed, resized, sibling = x.neg(), x.neg(), x.neg()
        assert_equals_plain(changed.squeeze_(0), -GRID[0])
        with pytest.warns(UserWarning, match="resized"):
            assert_equals_plain(torch.abs(put(GRID, mesh, Shard(0)), out=resized), GRID)
        assert_equals_plain(sibling, -GRID[:1])
        assert_equals_plain(x.neg(), -GRID[:1])


def test_views_of_a_normal_tensor_under_inference_mode(line):
    weight = put(GRID, line, Shard(0))
    with torch.inference_mode(), replayed(misses=None):
        for view in (weight.t(), weight.detach(), weight[:, 1], weight.chunk(2, 1)[0], weight.view(4, 2, 2)):
            assert not view.is_inference() and view._version == weight._version


def test_foreach_bumps_the_version_counter(line):
    parameter, other = put(GRID, line, Shard(0)).requires_grad_(), put(GRID, line, Shard(0))
    loss = (parameter * parameter).sum()
    with torch.no_grad():
        torch._foreach_add_([parameter], [other])
    assert (parameter._version, other._version) == (1, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
