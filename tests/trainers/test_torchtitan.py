"""torchtitan's own training step. It pins its dependencies, so `nox -s torchtitan` gives it an environment."""

import importlib.util
import os

import pytest
import torch.distributed as dist

from support.ranks import on_ranks
from support.training import assert_trains_as_stock, import_benchmark

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="no torchtitan")]


@pytest.mark.parametrize("checkpointed", [False, True], ids=["whole", "selective checkpointing"])
@on_ranks(2, 2)
def test_llama_trains_as_on_stock(mesh, checkpointed):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(mesh.size()))
    titan = import_benchmark("titan")
    assert_trains_as_stock(lambda: titan.Training(checkpointed, logs=True))
