"""On a release that we have not seen, a correction stays on if it passes its self-check."""

import io
import warnings
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.distributed._local_tensor import LocalTensorMode
from torch.distributed.tensor import Partial
from torch.distributed.tensor._utils import ExplicitRedistributionContext

import dtensor_dispatch
from dtensor_dispatch._corrections import features, kinds, table
from dtensor_dispatch._runtime import support
from dtensor_dispatch._runtime.switch import state
from support.dtensors import GRID, RELEASE, put
from support.programs import FAKE_MESH, run_code

CHECKED = [one for one in features.FEATURES if one.check]


@pytest.fixture(autouse=True)
def unknown_torch(monkeypatch):
    dtensor_dispatch.disable()
    monkeypatch.setattr(support, "TESTED_TORCH", ())
    monkeypatch.setenv("DTENSOR_DISPATCH_ALLOW_UNTESTED_TORCH", "1")
    monkeypatch.setattr(state, "warned", set())
    yield
    dtensor_dispatch.disable()


def test_every_self_check_passes_and_reports_nothing():
    before = dict(kinds.applied)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dtensor_dispatch.enable(strict=True)
    assert kinds.chosen == kinds.ALL and kinds.applied == before


@pytest.mark.parametrize("correction", [one for one in CHECKED if one.kind], ids=lambda one: one.name)
def test_a_self_check_fails_without_its_correction(correction):
    is_right_on_stock = {"split": RELEASE >= (2, 14), "lost_write": RELEASE < (2, 12), "reshape": RELEASE < (2, 12)}
    dtensor_dispatch.enable(strict=True)
    assert correction.check()
    dtensor_dispatch.enable(corrections=False)
    with mock.patch.object(kinds, "unavailable", {correction.kind}):
        assert correction.check() == is_right_on_stock.get(correction.name, False)


def test_one_that_fails_its_self_check_is_off_and_named(line, monkeypatch):
    rows_for = table.rows_for
    monkeypatch.setattr(table, "rows_for", lambda *op: [row for row in rows_for(*op) if row.kind != kinds.Kind.MEAN])
    with pytest.warns(RuntimeWarning, match=r"corrections are off.*: mean \(.*self-check fails\)\.$"):
        dtensor_dispatch.enable(strict=True)
    assert kinds.chosen == kinds.ALL - {kinds.Kind.MEAN}
    assert not put(GRID, line, Partial()).fill_(4).to_local().any()  # on the second rank


CONTEXTS = {
    "explicit redistribution": lambda: ExplicitRedistributionContext(strict=True),
    "local tensors": lambda: LocalTensorMode(4),
    "fake tensors": FakeTensorMode,
    "inference": torch.inference_mode,
}


@pytest.mark.filterwarnings("error:dtensor-dispatch")
@pytest.mark.parametrize("context", CONTEXTS)
def test_what_the_caller_has_turned_on_fails_no_self_check(fake_world, context):
    with CONTEXTS[context]():
        dtensor_dispatch.enable(strict=True)
        dtensor_dispatch.report(json=True, file=io.StringIO(), rank=None)
    assert kinds.chosen == kinds.ALL


@pytest.mark.parametrize(
    ("name", "is_labelled"),
    [("wrap", True), ("_dispatch_fast_path_python_tail", False), ("_optimize_transform_infos", False)],
)
def test_a_wrapper_that_changes_nothing_leaves_the_corrections_on(name, is_labelled):
    code = f"""
        import functools, warnings, dtensor_dispatch as dd
        from torch.distributed.tensor import _dispatch, _redistribute
        owner = _redistribute if hasattr(_redistribute, {name!r}) else _dispatch.OpDispatcher
        def wrapped(stock):
            patch = lambda *args: stock(*args)
            return functools.wraps(stock)(patch) if {is_labelled} else patch
        patch = wrapped(getattr(owner, {name!r}))
        setattr(owner, {name!r}, staticmethod(patch) if {name!r} == "wrap" else patch)
        warnings.filterwarnings("error", "dtensor-dispatch")
        for _ in range(2):
            assert dd.enable()
            x[1].fill_(3)
            assert (x.long() << 1).to_local().tolist() == [[2, 2], [6, 6]]
            dd.disable()
    """
    run_code(FAKE_MESH, code)


def test_a_later_release_keeps_its_results_without_the_loop(monkeypatch):
    monkeypatch.delenv("DTENSOR_DISPATCH_ALLOW_UNTESTED_TORCH")
    code = """
        import pytest, dtensor_dispatch as dd
        from dtensor_dispatch._patching import fingerprint
        lock = fingerprint._lock()
        own = {version: lock.pop(version) for version in list(lock) if version[:4] == torch.__version__[:4]}
        lock["2.98.0"] = own[max(own)]
        from dtensor_dispatch._runtime import support
        support.TESTED_TORCH = fingerprint.tested_releases()
        with pytest.warns(RuntimeWarning, match="is untested.*Running on stock torch, with corrections.$"):
            assert not dd.enable()
        x[1].fill_(7)
        assert x.to_local().tolist() == [[1, 1], [7, 7]]
    """
    run_code(FAKE_MESH, code)
