"""What the fuzzer finds that is meant to be so. Each entry checks for its cause, and not only for an op."""

import collections
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from support.dtensors import RELEASE, on_stock

from .judging import Case, Harm, is_more
from .program import Line

ONE_FLOAT32 = "all_reduce", 4


class Excuse(NamedTuple):
    harms: tuple[Harm, ...]
    applies: Callable  # to a case, our run, and a line's number
    reason: str


def _extra(case, ours, number):
    return list((collections.Counter(ours.sent[number]) - collections.Counter(case.stock.sent[number])).elements())


def _counts_targets(case, ours, number):
    line, extra = case.lines[number], _extra(case, ours, number)
    is_mean = ("cross_entropy" in line.text or "nll_loss" in line.text) and not {"sum", "none"} & {
        *line.text.split("'")
    }
    backwards = [n for n in ours.sent if case.lines[n].kind == "autograd" and line.names[0] in case.lines[n].names]
    saves = all(len(ours.sent[n]) < len(case.stock.sent[n]) for n in backwards[:1] if n in case.stock.sent)
    return RELEASE < (2, 14) and is_mean and {*extra} == {ONE_FLOAT32} and len(extra) <= case.runner.mesh.ndim and saves


def _reduces_a_number(case, ours, number):
    extra = _extra(case, ours, number)
    is_one_element = all(size <= 8 for _, size in extra) and len(extra) <= case.runner.mesh.ndim
    return ".item()" in case.lines[number].text and is_one_element


def _replaces_nan(case, ours, number):
    return number in case.users_of(
        [n for n, line in enumerate(case.lines) if "nan_to_num" in line.text and ours.sent.get(n)]
    )


def _compares_shapes(case, ours, number):
    lines = [n for n in ours.sent if n in case.stock.sent and "mapped(" in case.lines[n].text and _extra(case, ours, n)]
    made = {case.lines[n].names[0] for n in lines}
    reads = [n for n in case.plain.reads if case.lines[n].names[0] in made]
    return number in case.users_of(lines) and not all(case.stock.is_right(n, case.plain) for n in reads)


def _sums_rows(case, ours, number):
    others = [n for n in ours.sent if re.search(r"over_classes.*(p \* 2|p\.sin)", case.lines[n].text)]
    extras = {n: [name for name, _ in _extra(case, ours, n)] for n in others if n in case.stock.sent}
    return number in case.users_of([n for n, names in extras.items() if names == ["all_reduce"]])


def _assigns_data(case, ours, number):
    """We do as stock does when the name is bound to the new data instead, which it cannot ignore."""
    if number not in case.users_of([n for n, line in enumerate(case.lines) if ".data = " in line.text]):
        return False
    lines = tuple(line._replace(text=line.text.replace(".data = ", " = ")) for line in case.lines)
    with on_stock():
        stock = case.runner.run(case.whole._replace(lines=lines))
    reads_alike = not stock.is_right(number, case.plain) or ours.reads[number] == stock.reads[number]
    return number not in stock.sent or (reads_alike and not is_more(ours.sent[number], stock.sent[number]))


def _takes_view_of_old_data_again(case, ours, number):
    """Which tensors share memory is read at a program's end, when an assignment to `data` has changed that."""
    if not any(".data = " in line.text for line in case.lines):
        return False
    lines = tuple(
        Line(line.kind, line.text.replace(".data = ", ", ")) if ".data = " in line.text else line
        for line in case.program.lines
    )
    other = Case(case.runner, case.program._replace(lines=lines))
    is_alike = other.lines[number:][:1] == (case.lines[number],) and other.ours[1].sent.get(number) == ours.sent[number]
    return is_alike and number in other.stock.sent and _takes_view_again(other, ours, number)


def _widens_extremes(case, ours, number):
    has_extremes = any(re.search(r"\.am(ax|in)\(", line.text) for line in case.lines[: number + 1])
    narrowed = [(name, size // 2) for name, size in _extra(case, ours, number) if "reduce" in name]
    is_as_stock = len(ours.sent[number]) == len(case.stock.sent[number]) and {*narrowed} <= {*case.stock.sent[number]}
    return case.whole.dtype.itemsize == 2 and has_extremes and bool(narrowed) and is_as_stock


def _is_copy(case, name):
    """Whether it is a view on plain tensors, and on stock has memory of its own."""
    return case.stock.memory[name] != case.stock.memory[case.plain.memory[name]]


def _is_stale(case, name, number):
    """Whether its base was written through other memory since it was last used."""
    for line in reversed(case.lines[:number]):
        if name in line.names and line.kind != "view":
            return False
        for written in line.written:
            is_related = case.plain.memory[written] == case.plain.memory[name]
            if is_related and case.stock.memory[written] != case.stock.memory[name]:
                return True
    return False


def _sent_for_views(case, number, names):
    """What stock sent to take the views of these tensors' bases."""
    bases = {case.plain.memory[name] for name in names}
    views = [n for n, line in enumerate(case.lines[:number]) if line.kind == "view"]
    return [one for n in views if case.plain.memory[case.lines[n].names[0]] in bases for one in case.stock.sent[n]]


def _takes_view_again(case, ours, number):
    stale = [name for name in case.lines[number].names if _is_copy(case, name) and _is_stale(case, name, number)]
    allowed = collections.Counter(_sent_for_views(case, number, stale) * len(stale))
    return bool(stale) and not collections.Counter(_extra(case, ours, number)) - allowed


def _sends_write_back(case, ours, number):
    def is_sharded(name):
        reads = [n for n in case.stock.reads if case.lines[n].names == [name] and case.stock.has_value(n)]
        return any("Shard" in case.stock.reads[n][0].layout for n in reads)

    copies = [name for name in case.lines[number].written if _is_copy(case, name) and is_sharded(name)]
    copies = copies or _indexes_to_sharded_copy(case, number) * list(case.lines[number].written)
    most = len(copies) * case.runner.mesh.ndim + len(_sent_for_views(case, number, copies))
    return bool(copies) and len(_extra(case, ours, number)) <= most


def _writes_what_stock_cannot_read(case, ours, number):
    bases = {case.plain.memory[name] for name in case.lines[number].written}
    failed = [n for n in case.stock.reads if not case.stock.has_value(n)] + [case.stock.length] * bool(case.stock.error)
    uses_base = any(case.plain.memory[name] in bases for n in failed if n > number for name in case.lines[n].names)
    is_lookup = any("embedding(" in line.text and line.names[0] in bases for line in case.lines)
    return uses_base and is_lookup and not ours.error


def _indexes_to_sharded_copy(case, number):
    """Whether a line such as `x[::2] = 1` communicates to take its view, and gets a sharded one."""
    if not (view := re.match(r"x\d+\[.*?\]", case.lines[number].text)) or not case.stock.sent[number]:
        return False
    with on_stock():
        run = case.runner.run(case.whole._replace(lines=(*case.lines[:number], Line("read", f"read({view[0]})"))))
    return run.has_value(number) and "Shard" in run.reads[number][0].layout


def _signs_zeros(case, ours, number):
    [plain], mine, stocks = case.plain.reads[number], ours.reads[number][0], case.stock.reads[number][0]
    return mine.bits == plain.bits and mine.layout == stocks.layout and torch.equal(mine.numbers, stocks.numbers)


def _only_rounds(case, ours, number):
    """We have stock's very bits, or else a correction's own, which neither overflow nor lose much more than stock's."""
    if number not in case.right_in_float64 or ours.reads[number] == case.stock.reads.get(number):
        return number in case.right_in_float64
    if [read.bits for read in ours.reads[number]] == case.uncorrected_bits(number):  # where stock cannot get this far
        return True
    [plain], is_comparable = case.plain.reads[number], case.stock.has_value(number)
    most = 4 * max(1, case.stock.reads[number][0].error(plain)) if is_comparable else math.inf
    is_corrected = not is_comparable or number in case.unsound_on_stock
    return is_corrected and all(read.error(plain) < most for read in ours.reads[number])


EXCUSES = {
    "targets are counted in the forward": Excuse(
        (Harm.SENDS_MORE,),
        _counts_targets,
        "A mean over targets all-reduces their weight as one float32 in the forward, and stock does in the backward.",
    ),
    "a number is reduced": Excuse(
        (Harm.SENDS_MORE,),
        _reduces_a_number,
        "A partial tensor that is read as a number is reduced, even if each rank's share is the whole value.",
    ),
    "a NaN may be replaced": Excuse(
        (Harm.SENDS_MORE, Harm.DIFFERS),
        _replaces_nan,
        "A partial minimum is reduced before its NaNs are replaced, even if every rank has them, or none.",
    ),
    "shapes are compared": Excuse(
        (Harm.SENDS_MORE, Harm.RAISES),
        _compares_shapes,
        "local_map over uneven shards gathers the shapes of its results. Stock's are wrong, and decide later ops.",
    ),
    "data is assigned": Excuse(
        (Harm.SENDS_MORE, Harm.DIFFERS),
        _assigns_data,
        "An assignment to `data` brings its layout, even if stock's old values equal the new ones.",
    ),
    "rows are summed": Excuse(
        (Harm.SENDS_MORE, Harm.DIFFERS),
        _sums_rows,
        "The true gradient of log_softmax takes an all-reduce, even where the softmax is so sharp that it is zero.",
    ),
    "extremes are widened": Excuse(
        (Harm.SENDS_MORE,),
        _widens_extremes,
        "Maxima and minima in half precision are sent as integers of four bytes, even if none is a NaN.",
    ),
    "a view is taken again": Excuse(
        (Harm.SENDS_MORE,),
        lambda *where: _takes_view_again(*where) or _takes_view_of_old_data_again(*where),
        "A redistributed view is gathered again after a write to its base, even one that changed none of its values.",
    ),
    "a write is sent back": Excuse(
        (Harm.SENDS_MORE,),
        _sends_write_back,
        "A write to a view that is sharded otherwise than its base is sent back, even one that changed nothing.",
    ),
    "stock loses the tensor": Excuse(
        (Harm.SENDS_MORE,),
        _writes_what_stock_cannot_read,
        "A write to a view of a lookup reaches its base. On stock, using that base afterwards raises.",
    ),
    "stock is right by chance": Excuse(
        (Harm.SENDS_MORE, Harm.DIFFERS, Harm.RAISES),
        lambda case, ours, number: number in case.unsound_on_stock,
        "A correction cannot depend on values. Stock is seen to be wrong at this line, or before it, for some inputs.",
    ),
    "a zero has its sign": Excuse(
        (Harm.DIFFERS,), _signs_zeros, "Stock loses a write that changes only the signs of zeros."
    ),
    "rounding": Excuse(
        (Harm.WRONG, Harm.WRONG_TOO),
        _only_rounds,
        "Ranks add in another order than one process does, which shows where terms cancel. It is right in float64.",
    ),
}


def excuse_for(case, ours, finding):
    """The name of the first entry that applies, or None."""
    fitting = (name for name, excuse in EXCUSES.items() if finding.harm in excuse.harms)
    return next((name for name in fitting if EXCUSES[name].applies(case, ours, finding.line)), None)
