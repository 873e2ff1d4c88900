import gc
import importlib.util
import os
import sys
from pathlib import Path

import pytest

# What is not installed comes from this checkout, so that plain `pytest` works on a machine with no network.
for package in sorted(Path(__file__).parents[1].glob("packages/*/src/*/__init__.py")):
    if importlib.util.find_spec(package.parent.name) is None:
        sys.path.append(str(package.parents[1]))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), sys.path[-1]]))

pytest.register_assert_rewrite("support")

# Inductor would try out the CPU's vector instructions in each process, and start a pool to compile one small kernel.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays for good, so no garbage collection need walk it. Tests also collect less often."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks, below the summary


@pytest.fixture(scope="session", autouse=True)
def quick_startup():
    """Give the interpreters that tests start our `sitecustomize`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "support" / "startup"), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def fake_world():
    """Rank 3 of 8, with no peers. Collectives return at once, and with meaningless values."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=3, world_size=8, store=FakeStore())
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def cube(fake_world):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))


@pytest.fixture(scope="session")
def square(cube):
    return cube["dp", "tp"]


@pytest.fixture(scope="session")
def line(cube):
    return cube["tp"]
