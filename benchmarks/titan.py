"""torchtitan 0.3.0's own training step, for a small Llama under FSDP2 and tensor parallelism, on the CPU.

Importing this module points torchtitan at the CPU. It reads no data set, and uses SDPA, since flex attention has no
backward there.
"""

import atexit
import dataclasses
import functools
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.distributed.device_mesh import DeviceMesh

from cases import Case

os.environ.setdefault("LOCAL_RANK", "0")
sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.MagicMock()  # needs Triton

import torchtitan.tools.utils as platform  # noqa: E402

vars(platform).update(device_type="cpu", device_module=torch.cpu, get_local_device=lambda: torch.device("cpu"))

from torchtitan.components import metrics  # noqa: E402
from torchtitan.distributed.activation_checkpoint import SelectiveAC  # noqa: E402
from torchtitan.models import common, llama3  # noqa: E402
from torchtitan.models.common.attention import ScaledDotProductAttention  # noqa: E402
from torchtitan.models.llama3.config_registry import llama3_debugmodel  # noqa: E402

LAYERS, WIDTH, HEADS, VOCABULARY, BATCH, LENGTH = 4, 32, 4, 128, 2, 16
TENSOR_PARALLEL_RANKS = 2  # FSDP2 takes the others

_monitor = mock.MagicMock(device_name="A100")  # it must know the name
_monitor.get_peak_stats.return_value.configure_mock(max_reserved_gib=0.0, max_reserved_pct=0.0)
metrics.build_device_memory_monitor = lambda: _monitor
llama3.get_attention_config = lambda backend: ScaledDotProductAttention.Config()
logging.disable(logging.WARNING)


def _small(model: Any) -> Any:
    rope = common.ComplexRoPE.Config(dim=WIDTH // HEADS, max_seq_len=LENGTH, theta=500_000, scaling="llama")
    sizes = {"n_layers": LAYERS, "dim": WIDTH, "n_heads": HEADS, "hidden_dim": 2 * WIDTH}
    parts = {
        "tok_embeddings": {"num_embeddings": VOCABULARY, "embedding_dim": WIDTH},
        "norm": {"normalized_shape": WIDTH},
        "lm_head": {"in_features": WIDTH, "out_features": VOCABULARY},
    }
    return dataclasses.replace(
        model,
        dim=WIDTH,
        vocab_size=VOCABULARY,
        layers=llama3._build_llama3_layers(**sizes, rope=rope, attn_backend="flex"),
        **{name: dataclasses.replace(getattr(model, name), **changes) for name, changes in parts.items()},
    )


def _left_whole(model: torch.nn.Module, *, ac_config: Any, dump_folder: str, **unused: Any) -> torch.nn.Module:
    if ac_config is not None:
        ac_config.build(dump_folder=dump_folder).apply(model)
    return model


def _configuration(checkpointed: bool, sharded: bool) -> Any:
    config = llama3_debugmodel()
    config.model_spec.model = _small(config.model_spec.model)
    config.loss.loss_fn.global_vocab_size = VOCABULARY
    config.activation_checkpoint = SelectiveAC.Config() if checkpointed else None
    config.parallelism.spmd_backend = "partial_dtensor"  # its default, spmd_types, has next to no DTensor ops
    if sharded:
        config.parallelism.tensor_parallel_degree = TENSOR_PARALLEL_RANKS
    else:
        config.model_spec.parallelize_fn = _left_whole
    sizes = {"seq_len": LENGTH, "local_batch_size": BATCH, "steps": 10**6}
    config.training = dataclasses.replace(
        config.training, **sizes, mixed_precision_param="float32", disable_cuda_graphs=True
    )
    config.debug.seed, config.dump_folder = 0, tempfile.mkdtemp()
    atexit.register(shutil.rmtree, config.dump_folder, ignore_errors=True)
    config.tokenizer, config.dataloader = mock.MagicMock(), mock.MagicMock()
    return config


def _batches() -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
    generator = torch.Generator().manual_seed(torch.distributed.get_rank() // TENSOR_PARALLEL_RANKS)
    positions = torch.arange(LENGTH).expand(BATCH, LENGTH).contiguous()
    while True:
        tokens, labels = torch.randint(VOCABULARY, (2, BATCH, LENGTH), generator=generator)
        yield {"input": tokens, "positions": positions}, labels


class Training:
    """Calling it takes a step. With `logs`, it returns the loss, as torchtitan works it out for its log."""

    def __init__(self, checkpointed: bool, sharded: bool = True, logs: bool = False) -> None:
        config = _configuration(checkpointed, sharded)
        with mock.patch.object(type(config), "to_dict", return_value={}):  # which cannot take the mocks
            self.trainer = config.build()
        [self.model] = self.trainer.model_parts
        for module in self.model.modules():
            if isinstance(module, torch.distributed.fsdp.FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it sums
        self._loss: float | None = None
        self.trainer.metrics_processor.should_log = lambda step: logs
        self.trainer.metrics_processor.log = lambda step, loss, *rest, **extra: setattr(self, "_loss", loss)
        self._step = functools.partial(self.trainer.train_step, _batches())

    def __call__(self) -> float | None:
        self.trainer.step += 1
        self._step()
        return self._loss


def steps(mesh: DeviceMesh) -> Iterator[Case]:
    for name, checkpointed in (("FSDP2 with tensor parallel", False), ("the same, selective checkpointing", True)):
        yield Case(name, Training(checkpointed, sharded=False), Training(checkpointed))
