"""The lengths of all ranks' shards."""

import itertools

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from dtensor_dispatch._corrections.sizes import piece_sizes


def lengths_by_chunking(size, counts):
    pieces = [torch.empty(size)]
    for count in counts:
        pieces = [one for piece in pieces for one in (*piece.chunk(count), *[piece[:0]] * count)[:count]]
    return set(map(len, pieces))


def test_they_are_those_of_nested_chunks(fake_world):
    meshes = [init_device_mesh("cpu", shape) for shape in [(8,), (1, 8), (4, 2), (2, 4), (2, 2, 2)]]
    for mesh, size in itertools.product(meshes, range(70)):
        tensor = DTensor.from_local(torch.empty(0), mesh, [Shard(0)] * mesh.ndim, shape=(size,), stride=(1,))
        assert sorted(piece_sizes(tensor._spec, 0)) == sorted(lengths_by_chunking(size, mesh.shape))
