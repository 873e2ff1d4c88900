"""A function of torch's that has changed turns off the features that name it, and no others."""

import collections
import contextlib
import io
import itertools
import json
import operator
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import local_map
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module, style

import dtensor_dispatch
from dtensor_dispatch._patching import fingerprint
from dtensor_dispatch._runtime.switch import features_off
from dtensor_dispatch._torch_places import all_features
from support import fsdp
from support.dtensors import GRID, RELEASE, put
from support.edits import edited, python_function_at
from support.programs import python, run_code

FAST_PATHS = [one for one in all_features() if not hasattr(one, "kind")]
NEEDS_RELEASE = {"reads of placements": (2, 12), "FSDP2's hooks": (2, 13)}
sizes = itertools.count(64, 64)


@pytest.fixture(autouse=True)
def switched_on():
    """Here each test turns us on itself, once it has edited torch."""
    dtensor_dispatch.disable()


def named_by(feature):
    return feature.replaces + feature.mirrors


@contextlib.contextmanager
def on():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a correction is off
        with dtensor_dispatch.enabled(strict=True):
            yield


def names_of_those_off():
    return {feature.name for feature in features_off()}


def test_nothing_is_off_on_a_tested_release():
    with dtensor_dispatch.enabled(strict=True):
        assert [feature.name for feature in features_off() if feature.is_for_this_torch()] == []


@pytest.mark.parametrize("feature", [*filter(named_by, all_features())], ids=lambda feature: feature.name)
def test_an_edit_turns_off_those_that_name_the_function(feature, tmp_path):
    with on():
        before = names_of_those_off()
    found = [(place, function) for place in named_by(feature) if (function := python_function_at(place))]
    if not found or feature.name in before:
        pytest.skip("this torch has none of its functions in Python, or it was written for another release")
    for place, function in {found[0], found[-1]}:
        naming = {
            one.name
            for one in all_features()
            if not one.check
            for other in named_by(one)
            if python_function_at(other) is function
        }
        with edited(function, tmp_path), on():
            assert names_of_those_off() == before | naming, place
            assert feature.check or place.partition(":")[2].rpartition(".")[2] in feature.why_off()
    with on():
        assert names_of_those_off() == before


def test_comments_and_docstrings_do_not_count_and_indentation_does(tmp_path):
    def fingerprint_of(source):
        (path := tmp_path / f"{hash(source)}.py").write_text(source)
        exec(compile(source, path, "exec"), made := {})
        return fingerprint.fingerprint(made["f"])

    plain = fingerprint_of("def f(x):\n    if x:\n        x = 1\n    return x\n")
    assert plain == fingerprint_of('def f(x: int):\n  """Doc."""\n  if (x):  # why\n    x = 1\n\n  return x\n')
    assert plain != fingerprint_of("def f(x):\n    if x:\n        x = 1\n        return x\n")
    with_text = 'def f(x):\n    x = """\nat the margin\n"""\n# a comment\n    return '
    assert len({fingerprint_of(f"{with_text}{end}\n") for end in "12"} - {"?"}) == 2


@pytest.fixture(scope="module")
def use_every_feature(square, line):
    layer = parallelize_module(torch.nn.Linear(4, 4), line, ColwiseParallel(), src_data_rank=None)
    sharded = fsdp.make_model(line), fsdp.make_model(line, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    mapped = local_map(torch.neg, [Shard(0)], ([Shard(0)],), device_mesh=line)
    reads = [*map(operator.methodcaller, ("size", "get_group", "get_local_rank", "get_rank"))]

    def use():
        x = DTensor.from_local(GRID.clone().requires_grad_(), line, [Shard(0)])
        pending = x.redistribute(line, [Replicate()], async_op=True).to_local()
        (pending * 2 + x.full_tensor() + x.softmax(0).to_local() + layer(GRID).sum()).sum().backward()
        mapped(x)
        with torch.device("cpu"):
            layer(GRID)
        for name, argument in [("_group_or_group_name", line.get_group()), ("_maybe_wrap_tensor", GRID)]:
            list(map(getattr(funcol, name, id), [argument]))  # from C, since Python 3.11 would go past a shortcut
        with loss_parallel():
            F.cross_entropy(put(GRID, line, Shard(1)), torch.zeros(4, dtype=torch.long))
        for read in reads:
            read(line)
        assert operator.getitem(square, "tp") and square.shape and not isinstance(Replicate(), Shard)
        for model in sharded:
            model.zero_grad()
            fsdp.step(model)
        new = DTensor.from_local(torch.ones(next(sizes), 4), square, [Partial(), Shard(0)])
        new.t(), new.topk(1, 0)

    return use


def calls_in(use):
    """How often a warm run calls each Python function."""
    use(), use()
    counts = collections.Counter()
    sys.setprofile(lambda frame, event, _: event == "call" and counts.update([frame.f_code]))
    try:
        use()
    finally:
        sys.setprofile(None)
    return counts


@pytest.fixture(scope="module")
def usual_calls(use_every_feature):
    dtensor_dispatch.disable()
    stock = calls_in(use_every_feature)
    with on():
        return stock, calls_in(use_every_feature), names_of_those_off()


@pytest.mark.parametrize("feature", [*filter(named_by, FAST_PATHS)], ids=lambda feature: feature.name)
def test_an_edit_runs_where_the_feature_would_go_past_it(feature, use_every_feature, usual_calls, tmp_path):
    stock, ours, off = usual_calls
    functions = set(map(python_function_at, named_by(feature))) - {None}
    skipped = [function for function in functions if stock[function.__code__] > ours[function.__code__]]
    if feature.name in off or not functions or NEEDS_RELEASE.get(feature.name, RELEASE) > RELEASE:
        pytest.skip("it was written for another release, or this torch has its functions in C++")
    if feature.name == "random ops":
        pytest.skip("the CPU has no tracker, so tests/device has this test")
    usual = [ours[function.__code__] for function in skipped]
    with contextlib.ExitStack() as stack:
        for context in (*(edited(function, tmp_path) for function in skipped), on()):
            stack.enter_context(context)
        dtensor_dispatch.reset_stats()
        counts = calls_in(use_every_feature)
        assert any(counts[function.__code__] > count for function, count in zip(skipped, usual, strict=True))
        assert dtensor_dispatch.stats().hits
        dtensor_dispatch.report(json=True, rank=None, file=(text := io.StringIO()))
    reported = {row["name"] for row in json.loads(text.getvalue())["features_off"]}
    assert (feature.name in reported) == feature.is_for_this_torch()


def test_an_edited_file_changes_results_as_on_stock_and_is_named(tmp_path):
    """Nothing is patched here: Python imports the module from a copy."""
    source, hook = Path(style.__file__).read_text(), "        input_tensor = inputs[0]\n"
    (tmp_path / "style.py").write_text(source.replace(hook, hook.replace("[0]", "[0] * 0"), 1))
    (tmp_path / "fork.py").write_text(
        f"""if True:
        import importlib.util, sys
        class Finder:
            def find_spec(self, name, *_):
                if name == {style.__name__!r}:
                    return importlib.util.spec_from_file_location(name, {str(tmp_path / "style.py")!r})
        sys.meta_path.insert(0, Finder())
        """
    )
    code = """
        import fork, torch, dtensor_dispatch as dd
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        from torch.testing._internal.distributed.fake_pg import FakeStore
        torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        layer = parallelize_module(torch.nn.Linear(4, 4, bias=False), mesh, ColwiseParallel(), src_data_rank=None)
        dd.enable(strict=True)
        assert not any(layer(torch.ones(2, 4)).any() for _ in range(3)) and dd.stats().hits
        dd.report()
    """
    doctor = "import fork, runpy; runpy.run_module('dtensor_dispatch', run_name='__main__')"
    for output in (run_code(code, cwd=tmp_path).stdout, python("-c", doctor, "doctor", cwd=tmp_path).stdout):
        [line] = [line for line in output.splitlines() if line.split()[:1] in (["off"], ["off:"])]
        assert "parallel styles" in line and "ColwiseParallel._prepare_input_fn changed" in line
