"""The ways in which a run of ours can be worse than stock's, or wrong."""

import enum
from functools import cached_property
from typing import NamedTuple

import torch

import dtensor_dispatch
from support.dtensors import on_stock

OTHER_VALUES = 4


class Harm(enum.Enum):
    STRANDS = "we strand a rank, and stock does not"
    STRANDS_TOO = "we strand a rank, as stock does"
    RAISES = "we raise, and stock does not"
    WRONG = "we are wrong, and stock is right"
    DIFFERS = "both are right, but with other bits or in another layout"
    SENDS_MORE = "we send more than stock"
    WRONG_TOO = "we are silently wrong, where stock is wrong or raises"
    NEEDS_NATIVE = "it goes otherwise when one rank has no native module"


class Finding(NamedTuple):
    harm: Harm
    line: int
    detail: str


class Case:
    """A program, and how it went on plain tensors, on stock, and with us when cold and when warm."""

    def __init__(self, runner, program):
        self.runner, self.program, self.whole = runner, program, program.reading_all()
        self.lines, self.plain = self.whole.lines, runner.plain(self.whole)
        with on_stock():
            self.stock = runner.run(self.whole)
        self.ours = cold_and_warm(runner, self.whole)

    @cached_property
    def stock_is_right(self):
        return not self.stock.strands and all(self.stock.is_right(line, self.plain) for line in self.plain.reads)

    def findings(self, ours):
        stock, plain = self.stock, self.plain
        if ours.strands:
            harm = Harm.STRANDS_TOO if stock.strands else Harm.STRANDS
            yield Finding(harm, ours.length, f"{ours.error}, and on stock {stock.error}")
        elif ours.length < stock.length:
            yield Finding(Harm.RAISES, ours.length, ours.error)
        for line, reads in ours.reads.items():
            detail = f"we read {set(reads)}, stock {set(stock.reads.get(line, [stock.error]))}, not {plain.reads[line]}"
            if stock.is_right(line, plain) and reads != stock.reads[line]:
                harm = Harm.DIFFERS if ours.is_right(line, plain) else Harm.WRONG
                yield Finding(harm if ours.has_value(line) else Harm.RAISES, line, detail)
            elif ours.has_value(line) and not ours.is_right(line, plain):
                yield Finding(Harm.WRONG_TOO, line, detail)
        # A collective may move to another line, so long as the program sends no more in all.
        lines = [
            line for line in ours.sent if line in stock.sent and (line not in plain.reads or stock.has_value(line))
        ]
        if is_more(*([one for line in lines for one in run.sent[line]] for run in (ours, stock))):
            for line in lines:
                if is_more(ours.sent[line], stock.sent[line]):
                    yield Finding(Harm.SENDS_MORE, line, f"we send {ours.sent[line]}, stock {stock.sent[line]}")

    @cached_property
    def right_in_float64(self):
        """The lines at which we read the right value when next to nothing rounds."""
        precise = self.whole._replace(dtype=torch.float64)
        plain, ours = self.runner.plain(precise), self.runner.run(precise)
        return {line for line in plain.reads if ours.is_right(line, plain)}

    @cached_property
    def unsound_on_stock(self):
        """The lines at which stock is seen to go wrong for some inputs, and the lines that use what those made."""
        found, spoilt, before = set(), set(), set()
        with on_stock():
            steps = [number for number, line in enumerate(self.program.lines) if not line.is_input]
            wrong = {number: self._wrong_after(number) for number in steps}
        for number, line in enumerate(self.lines):
            now = wrong.get(number, before)
            bases = {self.plain.memory[name] for name in line.written}
            if {*line.names} & (spoilt | before | now) or bases & (now - before):
                found.add(number)
                made = {*line.names} - {name for earlier in self.lines[:number] for name in earlier.names}
                spoilt |= made | {name for name, base in self.plain.memory.items() if base in bases}
            before = now
        return found

    def uncorrected_bits(self, line):
        with dtensor_dispatch.enabled(corrections=False):
            run = self.runner.run(self.whole)
        return run.has_value(line) and [read.bits for read in run.reads[line]]

    def users_of(self, numbers):
        """These lines, and those that use what they made."""
        found, made, seen = set(), set(), set()
        for number, line in enumerate(self.lines):
            if number in numbers or made & {*line.names}:
                found.add(number)
                made |= {*line.names} - seen | {*line.written}
            seen |= {*line.names}
        return found

    def _wrong_after(self, number):
        """Each start of the program runs by itself, since a read can change a later one."""
        wrong = set()
        for values in range(OTHER_VALUES):
            start = self.program.cut(number + 1)._replace(dtype=torch.float64, values=values).reading_all()
            plain, stock = self.runner.plain(start), self.runner.run(start)
            lines = [line for line in plain.reads if line > number and stock.has_value(line)]
            wrong |= {start.lines[line].names[0] for line in lines if not stock.is_right(line, plain)}
        return wrong


def cold_and_warm(runner, program):
    dtensor_dispatch.clear_cache()
    cold = runner.run(program)
    dtensor_dispatch.reset_stats()
    return cold, runner.run(program)


def is_more(ours, stock):
    return len(ours) > len(stock) or sum(size for _, size in ours) > sum(size for _, size in stock)
