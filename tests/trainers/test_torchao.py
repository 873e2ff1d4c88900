"""torchao's float8 and int8 training. `nox -s torchtitan` has the environment."""

import importlib.util

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support.merging import Gated
from support.ranks import on_ranks
from support.training import assert_needs_no_more_memory, assert_trains_as_stock

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="no torchao")]


class Training:
    def __init__(self, mesh, sharding, variant):
        from torchao import float8, optim, quantization
        from torchao.float8 import float8_tensor_parallel as styles
        from torchao.prototype.quantized_training import int8_weight_only_quantized_training

        torch.manual_seed(0)
        torch.set_default_device("cpu" if variant == "default device" else None)
        has_bias = (sharding, variant) == ("FSDP2", "float8")  # so that it is gathered as bytes: gloo has no float8
        self.model = nn.Sequential(Gated(has_bias, width=64), Gated(has_bias, width=64))
        column, row = ColwiseParallel, RowwiseParallel
        if variant == "float8":
            config = float8.Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=sharding == "FSDP2")
            float8.convert_to_float8_training(self.model, config=config)
            column, row = styles.Float8ColwiseParallel, styles.Float8RowwiseParallel
        if variant == "int8":
            quantization.quantize_(self.model, int8_weight_only_quantized_training())
        if sharding == "FSDP2":
            policy = MixedPrecisionPolicy(*[torch.bfloat16, torch.float32] * (variant == "bfloat16"))
            for module in (*self.model, self.model):
                fully_shard(module, mesh=mesh, mp_policy=policy)
        else:
            parallelize_module(self.model, mesh, {"*.gate": column(), "*.up": column(), "*.down": row()})
        parameters = self.model.parameters()
        self.optimizer = optim._AdamW(parameters) if variant == "int8" else torch.optim.AdamW(parameters, fused=True)

    def __call__(self):
        loss = self.model(torch.randn(16, 64) * 4).float().square().mean()
        loss.backward()
        self.optimizer.step(), self.optimizer.zero_grad()
        return loss.detach()


@pytest.mark.parametrize(
    ("sharding", "variant"),
    [("FSDP2", variant) for variant in ("plain", "bfloat16", "default device", "int8", "float8")]
    + [("tensor parallel", variant) for variant in ("default device", "float8")],
)
@on_ranks(2)
def test_it_trains_as_on_stock(mesh, sharding, variant):
    torch.compiler.set_stance("force_eager")  # torchao's optimizer would compile itself
    assert_trains_as_stock(lambda: Training(mesh, sharding, variant), fewest_hits=2)
    assert_needs_no_more_memory(lambda: Training(mesh, sharding, variant))
