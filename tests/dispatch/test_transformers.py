import pytest

from support.ranks import on_ranks
from support.training import assert_trains_as_stock, import_benchmark


@pytest.mark.parametrize("sharding", ["tensor_parallel", "fully_sharded"])
@on_ranks(2)
def test_llama_trains_as_on_stock(mesh, sharding):
    llama = import_benchmark("transformers_llama")
    assert_trains_as_stock(lambda: llama.Training(getattr(llama, sharding)(mesh)))
