"""torchtitan's own training step. It pins its dependencies, so `nox -s torchtitan` gives it an environment."""

import importlib.util
import os

import pytest
import torch.distributed as dist

from support.ranks import on_ranks
from support.training import assert_needs_no_more_memory, assert_trains_as_stock, import_benchmark

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="no torchtitan")]


@pytest.mark.parametrize(
    "setup",
    [{}, {"tensor_ranks": 2}, {"tensor_ranks": 2, "checkpointed": True}, {"tensor_ranks": 2, "expert_ranks": 2}],
    ids=["FSDP2", "tensor parallel", "checkpointing", "experts"],
)
@on_ranks(2, 2)
def test_it_trains_as_on_stock(mesh, setup):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(mesh.size()))
    titan = import_benchmark("titan")
    # Its activations are plain tensors, and FSDP2's stand-ins count apart, so a step has few hits.
    assert_trains_as_stock(lambda: titan.Training(titan.Setup(**setup), logs=True), fewest_hits=20)
    assert_needs_no_more_memory(lambda: titan.Training(titan.Setup(**setup), logs=True))
