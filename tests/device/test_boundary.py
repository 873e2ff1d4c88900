"""The boundary and its collectives, with backward on the device's thread."""

import itertools

import pytest
from torch.distributed.tensor import Partial, Replicate, Shard

from support.devices import on_device
from support.dtensors import put

LAYOUTS = (Replicate(), Shard(0), Shard(1), Partial())


def there_and_back(device, mesh, shape, source, target, **options):
    x = put(device.randn(*shape), mesh, source).requires_grad_()
    local = x.redistribute(mesh, [target], **options).to_local()
    local.sin().sum().backward()
    return local, x.grad


def names(log):
    return {entry[0].split()[0] for entry in log}


@pytest.mark.parametrize("async_op", [False, True])
@on_device
def test_every_redistribution(device, mesh, async_op):
    log = []
    # Even, uneven, and with an empty shard.
    for shape, source, target in itertools.product([(8, 4), (5, 7), (1, 9)], LAYOUTS, LAYOUTS[:3]):
        arguments = device, mesh, shape, source, target
        log += device.assert_as_stock(lambda given=arguments: there_and_back(*given, async_op=async_op))
    if mesh.size() > 1:
        assert {"alltoall_base_", "allreduce_", "wait"} <= names(log)
        assert {thread for what, thread, *_ in log if what.startswith("alltoall")} == {"caller", "device thread"}
