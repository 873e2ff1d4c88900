"""A torch in which a function that the package depends on has changed is an untested one."""

import functools
import re

import pytest
import torch

import compiled_autograd_tls as tls
from compiled_autograd_tls import _torch_places as declared
from compiled_autograd_tls._patching import fingerprint
from support.backwards import Spy, backward
from support.edits import put_edited_copy
from support.programs import ROOT


@pytest.fixture
def edit(monkeypatch, tmp_path):
    return functools.partial(put_edited_copy, monkeypatch, tmp_path)


@pytest.fixture(autouse=True)
def uninstalled(monkeypatch):
    """It asks for `monkeypatch` so that it ends first."""
    tls.uninstall()
    yield
    tls.uninstall()
    torch._dynamo.compiled_autograd.reset()


def is_compiled_under(switch):
    with switch(spy := Spy()):
        backward()
    return bool(spy.threads)


def test_nothing_has_changed_and_the_lock_has_every_place():
    tls.install()
    tls.uninstall()
    assert declared.changed() == []
    _, *rows = (line.split("\t") for line in fingerprint.LOCK.read_text().splitlines())
    assert [row[0] for row in rows] == sorted(declared.locked_places())
    assert [row[0] for row in rows if {"?", "-"} & set(row)] == []


@pytest.mark.parametrize("place", declared.locked_places())
def test_a_changed_function_is_named_and_torch_is_left_alone(edit, place):
    edit(place, "pass")
    engine = torch.autograd.Variable._execution_engine
    with pytest.raises(RuntimeError, match=f"untested.*has changed {re.escape(place)}\\. "):
        is_compiled_under(tls.enable)
    assert torch.autograd.Variable._execution_engine is engine
    assert is_compiled_under(torch._dynamo.compiled_autograd._enable)


def test_comments_change_nothing(edit):
    for place in declared.locked_places():
        edit(place, "# a comment")
    assert is_compiled_under(tls.enable)


@pytest.mark.parametrize("says_what_it_wraps", [False, True])
def test_a_mirrored_function_may_be_wrapped(monkeypatch, says_what_it_wraps):
    def wrapped(stock):
        def wrapper(*args, **kwargs):
            return stock(*args, **kwargs)

        return functools.wraps(stock)(wrapper) if says_what_it_wraps else wrapper

    for place in declared.MIRRORS:
        monkeypatch.setattr(*fingerprint.locate(place), wrapped(fingerprint.stored_at(place)))
    assert is_compiled_under(tls.enable)


def test_the_readme_says_what_is_replaced_and_mirrored():
    cells = [
        ", ".join(f"`{place.partition(':')[2]}`" for place in places)
        for places in (declared.REPLACES, declared.MIRRORS)
    ]
    row = " | ".join([declared.NAME.capitalize(), *cells])
    assert f"| {row} |" in (ROOT / "packages/compiled-autograd-tls/README.md").read_text()
