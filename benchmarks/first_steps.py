"""Steps that nothing has been planned for, on meshes of several dimensions."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from cases import Case, Work

WIDTH = 64


def _block() -> nn.Module:
    return nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH))


def _step(model: nn.Module, x: torch.Tensor) -> Work:
    return lambda: (x + model(x)).square().sum().backward()


def _sharded_step(mesh: DeviceMesh) -> Work:
    """The weights are split along the last dimension of the mesh, and the batch along the others."""
    model, others = _block(), mesh.ndim - 1
    split = {"1.weight": Shard(0), "1.bias": Shard(0), "3.weight": Shard(1)}
    for name, parameter in list(model.named_parameters()):
        placements = [*[Replicate()] * others, split.get(name, Replicate())]
        owner, _, field = name.partition(".")
        sharded = distribute_tensor(parameter, mesh, placements, src_data_rank=None)
        setattr(model[int(owner)], field, nn.Parameter(sharded))
    return _step(model, DTensor.from_local(torch.randn(2, 8, WIDTH), mesh, [*[Shard(0)] * others, Replicate()]))


def steps(line: DeviceMesh) -> Iterator[Case]:
    _sharded_step(line)()  # for what torch imports and sets up on an op's first use
    plain = _step(_block(), torch.randn(2, 8, WIDTH))
    plain()
    for shape in ((4, 2), (2, 2, 2)):
        # Other names make another mesh, so that neither side gains from the other's planning.
        meshes = [
            init_device_mesh("cpu", shape, mesh_dim_names=tuple(f"{side}{dim}" for dim in range(len(shape))))
            for side in ("stock", "ours")
        ]
        yield Case(f"a norm and an MLP, {len(shape)}-D mesh", plain, *map(_sharded_step, meshes), calls=1)
