"""The locks, the tool that writes them, and the page that lists the features."""

import importlib
import runpy
import shutil
import sys

import pytest
import torch

from support.programs import ROOT, python

LOCKS = {path.parents[1].name: path for path in sorted(ROOT.glob("packages/*/src/*/_patching/torch-lock.tsv"))}


def test_the_three_copies_of_the_fingerprint_are_the_same():
    assert len(LOCKS) == 3 and len({lock.with_name("fingerprint.py").read_text() for lock in LOCKS.values()}) == 1


@pytest.mark.parametrize("package", LOCKS)
def test_a_lock_has_every_declared_place_for_every_version_that_we_test(package):
    (_, *versions), *rows = (line.split("\t") for line in LOCKS[package].read_text().splitlines())
    tested = {path.read_text().strip().partition("==")[2] for path in ROOT.glob("requirements/torch-*.txt")}
    assert [row[0] for row in rows] == sorted(importlib.import_module(f"{package}._torch_places").locked_places())
    assert tested <= set(versions) and not any("?" in row for row in rows)


def test_the_page_of_features_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "list_features.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run tools/list_features.py"


def test_torch_diff_shows_a_new_releases_edit_and_locks_it(tmp_path):
    for folder in ("packages", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("build", "__pycache__"))
    version = torch.__version__.partition("+")[0]
    patch_release = f"{version.rpartition('.')[0]}.9"
    (tmp_path / "edited.py").write_text(
        f"""import torch
def forward(self, input):
    return 2 * input
torch.nn.Linear.forward, torch.__version__ = forward, type(torch.__version__)({patch_release!r})
"""
    )
    # Two Pythons stand for environments: one of the release before, where the tool looks for it, and one of the new.
    before = max(one for one in LOCKS["aot_glue"].read_text().split("\n")[0].split() if one[:4] == version[:4])
    old, new = tmp_path / f"torch-{before}" / "bin" / "python", tmp_path / "python"
    old.parent.mkdir(parents=True)
    old.write_text(f'#!/bin/sh\n[ "$1" = -m ] || exec {sys.executable} "$@"\n')
    new.write_text(f'#!/bin/sh\ncd {tmp_path}; exec {sys.executable} -c "import edited; $2"\n')
    old.chmod(0o755), new.chmod(0o755)

    def torch_diff(*options):
        return python(tmp_path / "tools" / "torch_diff.py", new, "--environments", tmp_path, *options).stdout

    shown = torch_diff()
    assert "named by dtensor_dispatch: linear layers" in shown and ": 1 of " in shown
    assert "-        return F.linear(" in shown and "+    return 2 * input" in shown
    torch_diff("--update")
    assert torch_diff().startswith(f"torch {patch_release}: 0 of ")
