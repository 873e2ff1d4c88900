"""Train a small Llama on stock torch and with dtensor-dispatch, and compare. Then do so with fewer collectives.

    torchrun --nproc-per-node 2 examples/train_llama.py

The text is Python's language reference, which every Python has for `help()`.
"""

import argparse
import statistics
import sys
import time
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import dtensor_dispatch
from llama import Llama, next_token_loss, sequence_parallel, tensor_parallel

WARM_UP = 3
BATCH, LENGTH = 1, 64  # torch 2.11 cannot fold sharded heads into a larger batch


def train(mesh: DeviceMesh, text: torch.Tensor, steps: int) -> tuple[list[float], float]:
    """Return every loss, and the median milliseconds of a warm step."""
    torch.manual_seed(0)
    model = sequence_parallel(Llama(), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses, seconds = [], []
    for step in range(steps):
        if step == WARM_UP:
            dtensor_dispatch.reset_stats()
        starts = torch.randint(len(text) - LENGTH, (BATCH, 1))
        began = time.perf_counter()
        loss = next_token_loss(model, text[starts + torch.arange(LENGTH + 1)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - began)
    return losses, 1000 * statistics.median(seconds[WARM_UP:])


def compare_merged(mesh: DeviceMesh, text: torch.Tensor) -> None:
    """Here each projection wraps its input by itself, so stock reduces the input's gradient for each."""
    model = tensor_parallel(Llama(), mesh)

    def step() -> None:
        model.zero_grad()
        next_token_loss(model, text[None, : LENGTH + 1]).backward()

    if dist.get_rank() == 0:
        print("\ntensor parallel, with merge_collectives=True")
    dtensor_dispatch.compare(step, merge_collectives=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps
    if steps <= WARM_UP:
        parser.error(f"--steps must be more than {WARM_UP}, which are for warming up")
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))

    stock_losses, stock_time = train(mesh, text, steps)
    dtensor_dispatch.enable(strict=True)
    losses, our_time = train(mesh, text, steps)

    stats = dtensor_dispatch.stats()
    calls = stats.hits + stats.misses + sum(stats.fallbacks.values())
    if dist.get_rank() == 0:
        print(f"stock torch       {stock_time:6.1f} ms a step")
        print(f"dtensor-dispatch  {our_time:6.1f} ms a step, {stock_time / our_time:.1f} times faster")
        print(f"ops replayed      {stats.hits / max(calls, 1):.1%} of {calls}")
        print(f"loss              {losses[0]:.3f} to {losses[-1]:.3f} in {steps} steps")
        print(f"losses identical  {'yes' if losses == stock_losses else 'NO'}")
    compare_merged(mesh, text)
    dist.destroy_process_group()
    sys.exit(losses != stock_losses)


if __name__ == "__main__":
    main()
