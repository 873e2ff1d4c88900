import sys

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard

from support.ranks import on_ranks
from support.training import assert_trains_as_stock, import_benchmark


@pytest.mark.parametrize("sharding", ["tensor_parallel", "fully_sharded"])
@on_ranks(2)
def test_llama_trains_as_on_stock(mesh, sharding):
    llama = import_benchmark("transformers_llama")
    assert_trains_as_stock(lambda: llama.Training(getattr(llama, sharding)(mesh)))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the last transformers for this Python does not shard the table")
@on_ranks(2)
def test_a_row_sharded_table_trains_as_on_stock_with_fused_adamw(mesh):
    def start():
        model = llama.tensor_parallel(mesh)
        assert model.model.embed_tokens.weight.placements == (Shard(0),)
        # A fused step takes either DTensors or plain tensors.
        groups = [
            {"params": [p for p in model.parameters() if isinstance(p, DTensor) == kind]} for kind in (True, False)
        ]
        return llama.Training(model, torch.optim.AdamW(groups, fused=True))

    llama = import_benchmark("transformers_llama")
    assert_trains_as_stock(start)
