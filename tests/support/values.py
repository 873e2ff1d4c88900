"""Small tensors, and short names for placements."""

import torch
from torch.distributed.tensor import Partial, Replicate, Shard

WHOLE, ROWS, COLUMNS, SUM = Replicate(), Shard(0), Shard(1), Partial()


def grid(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape).sin()


def integers(*values):
    return torch.tensor(values)
