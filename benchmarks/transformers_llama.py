"""A small Llama from transformers, trained with AdamW under its own tensor-parallel plan or under FSDP2."""

import os
import tempfile
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig

from cases import Case

LAYERS, WIDTH, HEADS, VOCABULARY, BATCH, LENGTH = 4, 32, 4, 128, 2, 16


def plain() -> nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": HEADS}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=LAYERS, use_cache=False, **sizes))


def tensor_parallel(mesh: DeviceMesh) -> nn.Module:
    """transformers applies a plan only as it loads a model, and reads the ranks from torchrun's variables."""
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(mesh.size()))
    with tempfile.TemporaryDirectory() as folder:
        plain().save_pretrained(folder)
        folders = [folder]
        if dist.get_backend() != "fake":  # only the first rank has saved it
            dist.broadcast_object_list(folders)
        model = LlamaForCausalLM.from_pretrained(folders[0], distributed_config=DistributedConfig(tp_plan="auto"))
        dist.barrier()
    return model.train()


def fully_sharded(mesh: DeviceMesh) -> nn.Module:
    model = plain()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


class Training:
    """Calling it takes a step, and returns the loss."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
        self.model, self._optimizer = model, optimizer or torch.optim.AdamW(model.parameters())
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self) -> torch.Tensor:
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), generator=self._generator)
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()


def steps(mesh: DeviceMesh) -> Iterator[Case]:
    for name, shard in (("tensor parallel", tensor_parallel), ("FSDP2", fully_sharded)):
        yield Case(name, Training(plain()), Training(shard(mesh)))
