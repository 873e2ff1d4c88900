"""torchtitan 0.4.0's own training step, for a small Llama and a small mixture of experts, on the CPU.

Importing this module points torchtitan at the CPU. Its defaults stay, but for these: the tokens are random, attention
is SDPA, parameters stay in float32, and there are no CUDA graphs or compiled regions.
"""

import atexit
import dataclasses
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
import torchtitan.tools.utils as platform
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from cases import Case

os.environ.setdefault("LOCAL_RANK", "0")
# torchtitan's other modules copy these as they are imported.
vars(platform).update(device_type="cpu", device_module=torch.cpu, get_local_device=lambda: torch.device("cpu"))
vars(torch.cpu).setdefault("empty_cache", lambda: None)

from torchtitan.observability import metrics  # noqa: E402

_monitor = mock.MagicMock(device_name="A100")  # it must know the name
_monitor.get_peak_stats.return_value.configure_mock(max_reserved_gib=0.0, max_reserved_pct=0.0)
metrics.build_device_memory_monitor = lambda: _monitor

from torchtitan.components.data.types import TokenizedTrainingMicrobatch  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.models.common.attention.attention import VarlenInnerAttention  # noqa: E402
from torchtitan.models.llama3.flavors import _build_llama3_layers  # noqa: E402
from torchtitan.models.qwen3.flavors import _build_qwen3_moe_layers  # noqa: E402
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel  # noqa: E402
from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug  # noqa: E402

LAYERS, WIDTH, HEADS, VOCABULARY, BATCH, LENGTH = 4, 32, 4, 128, 2, 16
TOKENS = BATCH * LENGTH


class Setup(NamedTuple):
    tensor_ranks: int = 1  # FSDP2 takes the others
    expert_ranks: int = 1  # more than one makes the model a mixture of experts
    checkpointed: bool = False


SETUPS = {
    "FSDP2": Setup(),
    "FSDP2 with tensor parallel": Setup(tensor_ranks=2),
    "the same, activation checkpointing": Setup(tensor_ranks=2, checkpointed=True),
    "MoE, tensor and expert parallel": Setup(tensor_ranks=2, expert_ranks=2),
}


def _attention(
    self: Any, q_THK: torch.Tensor, k_THK: torch.Tensor, v_THV: torch.Tensor, *, scale: float | None, **unused: Any
) -> torch.Tensor:
    """Varlen attention has no CPU kernel, but documents of one length make a batch. torchtitan passes these by name."""
    query, key, value = (packed.unflatten(0, (BATCH, LENGTH)).movedim(2, 1) for packed in (q_THK, k_THK, v_THV))
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale).movedim(1, 2).flatten(0, 1)


VarlenInnerAttention.forward = _attention
logging.disable(logging.WARNING)


def _small_layers(config: Any, has_experts: bool) -> list[Any]:
    rope = dataclasses.replace(config.model.layers[0].attention.rope, dim=WIDTH // HEADS)
    common = {"n_layers": LAYERS, "dim": WIDTH, "n_heads": HEADS, "n_kv_heads": HEADS, "rope": rope}
    common |= {"attn_backend": "varlen", "enable_sp": config.parallelism.enable_sequence_parallel}
    if not has_experts:
        return _build_llama3_layers(**common, hidden_dim=2 * WIDTH)
    experts = {"num_experts": 8, "top_k": 2, "moe_hidden_dim": WIDTH, "enable_ep": True}
    return _build_qwen3_moe_layers(**common, **experts, head_dim=WIDTH // HEADS)


def _small(model: Any, layers: list[Any]) -> Any:
    parts = {
        "tok_embeddings": {"num_embeddings": VOCABULARY, "embedding_dim": WIDTH},
        "norm": {"normalized_shape": WIDTH},
        "lm_head": {"in_features": WIDTH, "out_features": VOCABULARY},
    }
    resized = {name: dataclasses.replace(getattr(model, name), **changes) for name, changes in parts.items()}
    return dataclasses.replace(
        model, dim=WIDTH, vocab_size=VOCABULARY, layers=layers, local_compile_regions=[], **resized
    )


def _configuration(setup: Setup) -> Any:
    has_experts = setup.expert_ranks > 1
    degrees = {"tensor_parallel_degree": setup.tensor_ranks, "expert_parallel_degree": setup.expert_ranks}
    config = (qwen3_moe_debug if has_experts else llama3_debugmodel)(LENGTH, parallelism=ParallelismConfig(**degrees))
    config.model = _small(config.model, _small_layers(config, has_experts))
    config.loss.loss_fn.global_vocab_size = VOCABULARY
    if not setup.checkpointed:
        config.activation_remat = None
    sizes = {"num_tokens_per_microbatch_per_dp_rank": TOKENS, "steps": 10**6}
    config.training = dataclasses.replace(
        config.training, **sizes, mixed_precision_param="float32", disable_cuda_graphs=True
    )
    config.debug.seed, config.dump_folder = 0, tempfile.mkdtemp()
    atexit.register(shutil.rmtree, config.dump_folder, ignore_errors=True)
    config.tokenizer, config.dataloader = mock.MagicMock(), mock.MagicMock(max_num_documents=None)
    return config


def _batches(seed: int) -> Iterator[TokenizedTrainingMicrobatch]:
    generator = torch.Generator().manual_seed(seed)
    fixed = {
        "positions": torch.arange(TOKENS) % LENGTH,
        "padding_mask": torch.full([TOKENS], False),
        "loss_token_counts": torch.tensor(TOKENS),
        "routing_token_counts": torch.tensor([TOKENS]),
    }
    while True:
        tokens, labels = torch.randint(VOCABULARY, (2, TOKENS), generator=generator)
        yield TokenizedTrainingMicrobatch(input=tokens, labels=labels, **fixed)


class Training:
    """Calling it takes a step. With `logs`, it returns the loss, as torchtitan works it out for its log."""

    def __init__(self, setup: Setup, logs: bool = False) -> None:
        config = _configuration(setup)
        with mock.patch.object(type(config), "to_dict", return_value={}):  # which cannot take the mocks
            self._trainer = config.build()
        [self.model] = self._trainer.engine.model_parts
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it sums
        self._loss: float | None = None
        self._trainer.metrics_processor.should_log = lambda step: logs
        self._trainer.metrics_processor.log = lambda step, loss, *rest, **extra: setattr(self, "_loss", loss)
        self._batches = _batches(seed=torch.distributed.get_rank() // setup.tensor_ranks)

    def __call__(self) -> float | None:
        self._trainer.train_step(self._batches)
        return self._loss


def steps(mesh: DeviceMesh) -> Iterator[Case]:
    for name, setup in SETUPS.items():
        yield Case(name, None, Training(setup))  # torchtitan applies FSDP2 even on one rank, so there is no plain model
