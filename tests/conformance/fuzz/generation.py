"""Drawing a program from a seed. Every rank draws the same one."""

import math
import random
from functools import cached_property

import torch

from .program import Line, Program, run_plain
from .steps import PLOTS, STEPS

SIZES = 1, 2, 3, 4, 4, 5, 6, 6  # 4 leaves the last of three ranks nothing, and 6 is even on two and on three
DTYPES = torch.float32, torch.float32, torch.float16, torch.bfloat16
LARGEST = 60000  # that float16 holds
ATTEMPTS = 12


class Draw:
    """The fields of one step. An operand that does not exist yet becomes a line of its own."""

    def __init__(self, chance, mesh_shape, tensors, scale, tracks):
        self.chance, self.mesh_shape, self.tensors, self.scale, self.tracks = chance, mesh_shape, tensors, scale, tracks
        self.inputs, self.writes, self.count = [], [], len(tensors)

    def __getitem__(self, field):
        return getattr(self, field)

    def _name(self):
        self.count += 1
        return f"x{self.count}"

    def _placements(self, shape, partial):
        def one():
            if self.chance.random() < partial:
                return "Partial()"
            return self.chance.choice(["Replicate()", *(f"Shard({dim})" for dim in [0, *range(len(shape))] if shape)])

        if shape and len(self.mesh_shape) == 2 and self.chance.random() < 0.2:  # against the mesh's order
            dim = self.chance.randrange(len(shape))
            if shape[dim] % math.prod(self.mesh_shape) == 0:
                return f"[_StridedShard({dim}, split_factor={self.mesh_shape[1]}), Shard({dim})]"
        return f"[{', '.join(one() for _ in self.mesh_shape)}]"

    def _floats(self, shape, tracked=False):
        name, scale = self._name(), f", scale={self.scale}" * (self.scale != 1)
        call = f"floats({name[1:]}, {list(shape)}, {self._placements(shape, 0.1)}{scale})"
        self.inputs.append(Line("floats", f"{name} = {call}{'.requires_grad_()' * tracked}"))
        self.tensors = self.tensors | {name: torch.empty(list(shape))}
        return name

    def _integers(self, shape, below, padding=0):
        name, placements = self._name(), self._placements(shape if self.chance.random() < 0.5 + padding else (), 0)
        call = f"integers({name[1:]}, {list(shape)}, {placements}, below={below}, padding={padding})"
        self.inputs.append(Line("integers", f"{name} = {call}"))
        return name

    def _among(self, keep):
        """Later ones are likelier, which makes chains."""
        names = [name for name, x in self.tensors.items() if x.is_floating_point() and keep(x)]
        return self.chance.choices(names, range(2, len(names) + 2))[0]

    def _write_to(self, name):
        self.writes.append(name)
        return name

    def _size(self):
        return self.chance.choice(SIZES)

    @cached_property
    def x(self):
        if self.tensors:
            return self._among(lambda x: True)
        return self._floats([self._size() for _ in range(self.chance.choice([1, 2, 2, 2, 3, 3, 4]))], self.tracks)

    @cached_property
    def y(self):
        """Of the shape of `x`. A write from memory that overlaps its target has no defined result."""
        if self.chance.random() < 0.3:
            return self._among(lambda y: y.shape == self._x.shape and not torch._C._is_alias_of(y, self._x))
        return self._floats(self._x.shape)

    @property
    def _x(self):
        name = self.x
        return self.tensors[name]

    @cached_property
    def index(self):
        sizes = self._x.shape[: self.chance.choice([1, 1, 2])]
        start = self.chance.randrange(sizes[-1])
        last = self.chance.choice([start, start, f"{start}:", f":{start + 1}", f"{start}:{start + 2}", "::2"])
        return f"{':, ' * (len(sizes) - 1)}{last}"

    @cached_property
    def shape(self):
        count = self._x.numel()
        sizes = [size for size in range(1, 7) if count % size == 0]
        first, last = self.chance.choice(sizes), self.chance.choice([*sizes, *self._x.shape[-1:]])
        return self.chance.choice([[-1], [first, -1], [-1, last], [first, -1, last]])

    @cached_property
    def table(self):
        self.x = self._among(lambda x: x.is_leaf and x.dim() == 2) if self.tensors else self.x
        return self.x

    @cached_property
    def rows(self):
        name = self.table
        return self._integers([self.chance.choice([3, 3, 3, 4])], len(self.tensors[name]))

    @cached_property
    def places(self):
        shape = list(self._x.shape)
        below, shape[self.dim] = shape[self.dim], self.chance.choice([1, 1, 2])
        return self._integers(shape, below)

    @cached_property
    def weight(self):
        self.x = self._among(lambda x: x.is_leaf and x.is_contiguous())
        return self.written

    @cached_property
    def gradient(self):
        """A fused optimizer takes both as flat memory."""
        if self.chance.random() < 0.3:
            return self._floats(self._x.shape)
        return f"{self._among(lambda y: y.shape == self._x.shape and y.is_contiguous())}.detach()"

    new = cached_property(lambda self: self._name())
    written = cached_property(lambda self: self._write_to(self.x))
    also_written = cached_property(
        lambda self: self._write_to(self._among(lambda y: not torch._C._is_alias_of(y, self._x)))
    )
    leaf = cached_property(lambda self: self._among(lambda x: x.is_leaf and x.requires_grad))
    result = cached_property(lambda self: self._among(lambda x: x.grad_fn is not None))
    part = cached_property(lambda self: self._floats(eval(f"x[{self.index}]", {"x": self._x}).shape))
    matrix = cached_property(lambda self: self._floats([self._x.shape[-1], self._size()], self.tracks))
    vector = cached_property(lambda self: self._floats([self._x.shape[-2]]))
    classes = cached_property(
        lambda self: self._integers(self._x.shape[:-1], self._x.shape[-1], self.chance.choice([0, 0.3]))
    )
    placements = cached_property(lambda self: self._placements(self._x.shape, 0))
    out = cached_property(lambda self: self._write_to(self._floats([0] * self._x.dim())))
    dim = cached_property(lambda self: self.chance.randrange(-self._x.dim(), self._x.dim()))
    dims = cached_property(lambda self: self.chance.choice(["", "()", self.dim]))
    number = cached_property(lambda self: self.chance.choice([2, 3, -0.5]))
    reduction = cached_property(lambda self: repr(self.chance.choice(["mean", "sum", "none"])))
    manner = cached_property(lambda self: self.chance.choice(["foreach=False", "foreach=True", "fused=True"]))


def generate(seed, mesh_shape):
    chance = random.Random(seed)
    plot, program, tensors = chance.choice(PLOTS), Program(seed, chance.choice(DTYPES), ()), {}
    scale = chance.choice([1, 1, 64])  # sums of the squares of the large ones overflow float16
    tracks = any("autograd" in kinds for kinds in plot)
    for kinds in plot:
        for _ in range(ATTEMPTS):
            kind, draw = chance.choice(kinds.split()), Draw(chance, mesh_shape, tensors, scale, tracks)
            try:
                text = chance.choice(STEPS[kind]).format_map(draw)
                longer = program._replace(lines=(*program.lines, *draw.inputs, Line(kind, text, tuple(draw.writes))))
                after = run_plain(longer)
                if kind == "loss" and not after[draw.new].any():  # stock's wrong weights would not show
                    continue
                is_usable = all(x.numel() and not (x.abs() >= LARGEST).any() for x in after.values())
            except (RuntimeError, IndexError, ValueError, AttributeError):  # the last, for a `grad` that is None
                continue
            if is_usable:
                program, tensors = longer, after
                break
    return program
