"""Training someone else's model on stock and with us."""

import importlib
import sys

import torch

import dtensor_dispatch
from support import simulated
from support.dtensors import collectives, on_stock
from support.programs import ROOT

COLD_STEPS = WARM_STEPS = 2


def import_benchmark(name):
    sys.path += [str(ROOT / "benchmarks"), str(ROOT / "examples")]
    return importlib.import_module(name)


def plain_parts(tensor):
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor
    parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [plain_parts(part) for part in parts if isinstance(part, torch.Tensor)]


def assert_trains_as_stock(start, fewest_hits=500):
    """`start()` gives a training with a `model`. Calling that takes a step and returns the loss."""

    def train():
        training = start()
        with collectives() as issued:
            losses = [float(training()) for _ in range(COLD_STEPS)]
            dtensor_dispatch.reset_stats()
            losses += [float(training()) for _ in range(WARM_STEPS)]
        stats = dtensor_dispatch.stats()
        shards = {name: plain_parts(parameter.detach()) for name, parameter in training.model.named_parameters()}
        return losses, shards, [collective[:3] for collective in issued], stats

    dtensor_dispatch.enable(strict=True)
    with on_stock():
        stock_losses, stock_shards, stock_sent, _ = train()
    losses, shards, sent, stats = train()
    assert losses == stock_losses and len(set(losses)) == len(losses) and sent == stock_sent
    torch.testing.assert_close(shards, stock_shards, rtol=0, atol=0)
    assert stats.hits >= fewest_hits, stats
    assert stats.hits >= 0.98 * (stats.hits + stats.misses + sum(stats.fallbacks.values())), stats


def assert_needs_no_more_memory(start):
    """Nor may a warm step fall back. Gloo's threads free buffers when they like, so the least peak counts."""

    def peak():
        training = start()
        for _ in range(COLD_STEPS):
            training()
        dtensor_dispatch.reset_stats()
        return min(peak_of(training) for _ in range(4))

    peak_of = simulated.peak_on_the_host()
    dtensor_dispatch.enable(strict=True)
    with on_stock():
        stock = peak()
    ours = peak()
    assert 0 < ours <= stock and not dtensor_dispatch.stats().fallbacks, (ours, stock, dtensor_dispatch.stats())
