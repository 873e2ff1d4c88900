import inspect
import io
import json
import signal
import subprocess
import sys

import pytest
import torch
from torch.distributed.tensor import Partial, Shard

import dtensor_dispatch
from dtensor_dispatch._corrections import kinds
from support.dtensors import GRID, UNPLANNED, put, unplanned
from support.programs import FAKE_MESH


def printed(**options):
    dtensor_dispatch.report(rank=None, file=(text := io.StringIO()), **options)
    return json.loads(text.getvalue()) if options else text.getvalue()


def this_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def test_the_report_has_ops_reasons_and_moved_bytes(line):
    x = put(GRID, line, Shard(0))
    dtensor_dispatch.clear_cache()
    dtensor_dispatch.reset_stats()
    for _ in range(3):
        x.softmax(0), unplanned(x)
    dtensor_dispatch.report(file=(silent := io.StringIO()))
    facts, op = printed(json=True), "aten._softmax.default"
    assert {"op": op, "hits": 2, "misses": 1, "fallbacks": {}} in facts["ops"] and not silent.getvalue()
    assert facts["redistributions"] == [{"op": op, "from": "S(0)", "to": "R", "count": 3, "bytes": 96}]
    assert ": ".join(UNPLANNED) in printed() and f"96  {op}: S(0) to R" in printed()
    assert facts.keys() >= {"rank", "hits", "misses", "fallbacks", "plans", "evictions", "taken_apart"}


def test_the_answer_comes_first_then_fallbacks_with_advice_and_last_a_few_ops(line):
    x = put(GRID, line, Shard(0))
    names = ["sin", "cos", "tan", "exp", "log", "abs", "neg", "relu", "sqrt", "tanh", "sigmoid", "floor"]
    for name in names * 2:
        getattr(x, name)()
    unplanned(x)
    text = printed()
    order = ["planning", "rough estimate", ": ".join(UNPLANNED), "Leave out the generator", "misses  op", "more, which"]
    assert sorted(order, key=text.index) == order and sum(f"aten.{name}." in text for name in names) <= 8


def test_times_add_up_and_start_again(line):
    x = put(GRID, line, Shard(0))
    dtensor_dispatch.clear_cache()
    x.neg(), x.neg(), unplanned(x), x.argmax(1)
    facts = printed(json=True)
    seconds = [row["seconds"] for row in facts["fallback_costs"]]
    assert seconds == sorted(seconds, reverse=True) and len(seconds) >= 2 and min(seconds) > 0
    assert facts["fallback_seconds"] == sum(seconds) and facts["planning_seconds"] > 0
    x.neg()
    assert printed(json=True)["estimated_seconds_saved"] > facts["estimated_seconds_saved"] > 0
    dtensor_dispatch.reset_stats()
    facts = printed(json=True)
    assert facts["estimated_seconds_saved"] == facts["planning_seconds"] == facts["fallback_seconds"] == 0


def test_each_row_names_the_users_line(line):
    x, total = put(GRID, line, Shard(0)), put(GRID, line, Partial())
    kinds.forget()
    _, drawn = torch.nn.init.uniform_(x, generator=torch.Generator()), this_line()
    _, gathered = torch.nn.functional.softmax(x, 0), this_line()
    _, filled = total.fill_(1), this_line()
    torch.nn.functional.softmax(x, 0)
    facts = printed(json=True)
    assert {row["line"] for row in facts["fallback_costs"]} == {drawn, filled}
    assert [row["line"] for row in facts["redistribution_lines"] + facts["corrections"]] == [gathered, filled]
    assert all(f"first at {place}" in printed() for place in (drawn, gathered, filled))


ENDINGS = {
    "waiting in native code": ("", "torch.futures.Future().wait()", -signal.SIGTERM, 1),
    "with a handler of its own": ("signal.signal(15, lambda *_: sys.exit(9))", "time.sleep(600)", 9, 1),
    "never letting go of the GIL": ("", "ctypes.PyDLL(None).system(b'echo ready; exec sleep 20')", -signal.SIGTERM, 0),
}


@pytest.mark.parametrize(("prepare", "wait", "status", "reports"), ENDINGS.values(), ids=ENDINGS)
def test_sigterm_prints_the_report_and_ends_the_program_as_it_would_have(tmp_path, prepare, wait, status, reports):
    program = f"""
import ctypes, os, signal, sys, time
x + x
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
if (child := os.fork()) == 0:
    time.sleep(600)
time.sleep(0.2), os.kill(child, signal.SIGTERM)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
{prepare}
{"" if "ready" in wait else "print('ready', flush=True)"}
{wait}
"""
    (tmp_path / "job.py").write_text(FAKE_MESH + program)
    command = [sys.executable, "-m", "dtensor_dispatch", "run", "--json", tmp_path / "job.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.terminate()
            assert process.wait(60) == status
        finally:
            process.kill()
        assert not reports or [json.loads(line)["misses"] for line in process.stdout] == [2]
