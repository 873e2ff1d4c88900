"""A program is lines of Python that mean the same on plain tensors and on DTensors."""

import random
import re
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from support.truth import spread

from . import regions

PADDING = -100


class Line(NamedTuple):
    kind: str
    text: str
    written: tuple[str, ...] = ()

    @property
    def names(self):
        return list(dict.fromkeys(re.findall(r"\bx\d+\b", self.text)))

    @property
    def is_input(self):
        return self.kind in ("floats", "integers")


class Program(NamedTuple):
    seed: str
    dtype: torch.dtype
    lines: tuple[Line, ...]
    values: int = 0  # picks other numbers for the inputs

    def cut(self, length):
        return self._replace(lines=self.lines[:length])

    def reading_all(self):
        """With a read of each result, and each input that a write may have reached."""
        constant = ["integers"] if any(line.written for line in self.lines) else ["integers", "floats"]
        left_out = {line.names[0] for line in self.lines if line.kind in constant}
        names = dict.fromkeys(name for line in self.lines for name in line.names)
        reads = [Line("read", f"read({name})") for name in names if name not in left_out]
        return self._replace(lines=(*self.lines, *reads))

    def __str__(self):
        return "\n".join([f"# PROGRAM_SEED={self.seed}, in {self.dtype}", *(line.text for line in self.lines)])


def namespace(program, mesh, read):
    """What the lines can name. With no mesh, the inputs are plain."""

    def placed(make, seed, shape, placements):
        chance = random.Random(f"{seed} {program.values}")
        tensor = torch.tensor([make(chance) for _ in range(torch.Size(shape).numel())]).view(shape)
        tensor = tensor.to(program.dtype) if tensor.is_floating_point() else tensor
        return tensor.clone() if mesh is None else spread(tensor, mesh, *placements).detach()

    def floats(seed, shape, placements, scale=1):
        """Every dtype holds these exactly."""
        return placed(lambda chance: chance.randint(-32, 32) / 16 * scale, seed, shape, placements)

    def integers(seed, shape, placements, below, padding=0):
        def make(chance):
            return PADDING if chance.random() < padding else chance.randrange(below)

        return placed(make, seed, shape, placements)

    known = floats, integers, Partial, Replicate, Shard, _StridedShard, *regions.ALL
    return {"torch": torch, "F": F, "read": read} | {one.__name__: one for one in known}


def variables(names):
    return {name: value for name, value in names.items() if re.fullmatch(r"x\d+", name)}


def run_plain(program, read=lambda tensor: None):
    """Return the variables."""
    names = namespace(program, None, read)
    for line in program.lines:
        exec(line.text, names)
    return variables(names)
