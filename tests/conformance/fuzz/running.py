"""Running a program on the ranks. All of them get the same account of the run, so all judge it alike."""

import collections
import math
import signal
import textwrap
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from support.lockstep import Lockstep, Stranded

from ..harness import time_limit
from .program import namespace, variables

LINE_SECONDS = 60  # of the processor's time, which a compilation takes too
# As a share of the largest element. float64 settles whether a larger error is still only rounding.
TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


class Spinning(BaseException):
    """A line has used the processor for so long that it will never end."""


def _give_up(*_):
    raise Spinning


class Read(NamedTuple):
    shapes: tuple  # of the tensor, and of what it gathers to
    dtype: torch.dtype
    layout: str
    bits: str

    @property
    def numbers(self):
        return torch.tensor([float(number) for number in self.bits.split()], dtype=torch.float64)

    def error(self, plain):
        """The largest, as a multiple of what rounding usually explains."""
        if (self.shapes, self.dtype) != (plain.shapes, plain.dtype):
            return math.inf
        got, wanted, limits = self.numbers, plain.numbers, torch.finfo(self.dtype)
        largest = max(wanted.nan_to_num(0, 0, 0).abs().tolist(), default=0)
        usual = TOLERANCES[self.dtype] * largest + 2 * limits.tiny * limits.eps + 1e-12
        errors = torch.where(got.isclose(wanted, 0, 0, equal_nan=True), 0, (got - wanted).abs() / usual)
        return max(errors.nan_to_num(math.inf, math.inf).tolist(), default=0)

    def __repr__(self):
        shapes = " gathering to ".join(str(list(shape)) for shape in dict.fromkeys(self.shapes))
        return f"<{shapes} {self.layout}: {textwrap.shorten(self.bits, 200)}>"


class Run(NamedTuple):
    reads: dict  # by line: what each rank read, or the error that it got
    sent: dict  # by line: the name and the bytes of each collective
    memory: dict  # for each variable, the first that shares its storage
    length: int  # how many lines all ranks got through
    error: str | None
    strands: bool

    def has_value(self, line):
        return line in self.reads and all(isinstance(read, Read) for read in self.reads[line])

    def is_right(self, line, plain):
        return self.has_value(line) and all(read.error(plain.reads[line][0]) <= 1 for read in set(self.reads[line]))


class Runner(Lockstep):
    def __init__(self, mesh):
        super().__init__()
        self.mesh, self._sent = mesh, []
        signal.signal(signal.SIGVTALRM, _give_up)

    def meet(self, place, peers=(), size=0):
        self._sent.append((place.rpartition(":")[2], size))
        super().meet(place, peers, size)

    def plain(self, program):
        return self._alone(program, None)

    def run(self, program):
        own, runs = self._alone(program, self.mesh), [None] * self.mesh.size()
        dist.all_gather_object(runs, own._replace(strands=not self.finish()))
        length = min(run.length for run in runs)
        reads = {line: [run.reads[line][0] for run in runs] for line in runs[0].reads if line < length}
        strands = any(run.strands or run.length != length or run.error == repr(Spinning()) for run in runs)
        strands |= any(len(set(map(type, each))) > 1 for each in reads.values())
        sent = {line: list(map(max, zip(*(run.sent[line] for run in runs), strict=True))) for line in range(length)}
        error = min((run.error for run in runs if run.error), key=lambda text: "Stranded" in text, default=None)
        return Run(reads, sent, runs[0].memory, length, error, strands)

    def _alone(self, program, mesh):
        reads, sent, error = collections.defaultdict(list), {}, None
        names = namespace(program, mesh, lambda tensor: reads[len(sent)].append(_read(tensor)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                for number, line in enumerate(program.lines):
                    self._sent = []
                    with time_limit(LINE_SECONDS):
                        exec(line.text, names)
                    sent[number] = self._sent
            except (Stranded, Spinning, Exception) as raised:
                error = _in_words(raised)
        self._sent = []
        return Run(dict(reads), sent, _memory(variables(names)), len(sent), error, False)


def _in_words(error):
    if "third_party/gloo" in str(error):  # the group is lost, and every later call would raise
        raise error
    return " ".join(repr(error).split())[:200]


def _read(tensor):
    """An error here ends no program, so that it hides no other read."""
    whole, layout = tensor, ""
    if isinstance(tensor, DTensor):
        try:
            with torch.no_grad():
                whole = tensor.full_tensor()
        except Exception as error:
            return _in_words(error)
        placements = ["a mask" if hasattr(one, "mask_buffer") else one for one in tensor.placements]
        layout = f"{placements} with strides {tensor.stride()}"
    bits = " ".join(map(repr, whole.detach().clone().flatten().tolist()))
    return Read((tuple(tensor.shape), tuple(whole.shape)), whole.dtype, layout, bits)


def _memory(tensors):
    first, found = {}, {}
    for name, tensor in tensors.items():
        local = getattr(tensor, "_local_tensor", tensor)
        found[name] = first.setdefault(getattr(local, "elem", local).untyped_storage()._cdata, name)
    return found
