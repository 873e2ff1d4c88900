"""Imports run one way, and each package keeps torch's private names in its binding module."""

import ast
import graphlib
import importlib.util
import re

import pytest

from support.programs import ROOT

PACKAGES = {path.parent.name: path.parent for path in ROOT.glob("packages/*/src/*/__init__.py")}
NATIVE = PACKAGES["dtensor_dispatch"] / "_engine"

# A module of dtensor-dispatch may import only from its own tier, and from those before it.
TIERS = [
    ("_errors", "_core", "_torch", "_reasons"),
    ("_lines",),
    ("_build", "_engine._native"),
    ("_patching",),
    ("_engine",),
    ("_engine.collectives", "_engine.shapes"),
    ("_engine.ops", "_engine.boundary"),
    ("_engine.features", "_engine.verify", "_engine.planner"),
    ("_corrections", "_features"),
    ("_merging",),
    ("_runtime", "_torch_places"),
    ("_report",),
    ("__init__",),
    ("_launch",),
    ("_cli", "__main__"),
]
# What the native code in each folder may use, beside its own and `base`.
NATIVE_TIERS = {
    "base": set(),
    "collectives": set(),
    "shapes": {"ops"},
    "ops": {"collectives", "shapes"},
    "boundary": {"collectives"},
    "composite": {"collectives", "ops", "boundary"},
    "mesh_reads": set(),
    "styles": {"collectives", "ops", "boundary", "composite", "mesh_reads"},
    "local_map": {"collectives", "boundary", "mesh_reads", "styles"},
    "loss_parallel": {"collectives", "ops"},
    "fsdp": set(),
    "wrappers": {"collectives", "mesh_reads"},
}
FOLDERS = {path.parent.name: path.parent for path in PACKAGES["dtensor_dispatch"].rglob("*.pxi")}


def modules(package):
    folder = PACKAGES[package]
    paths = [*folder.rglob("*.py"), *folder.rglob("*.pyi")]
    return {".".join(path.relative_to(folder).with_suffix("").parts): ast.parse(path.read_text()) for path in paths}


def imports(package):
    """For each module, those of the same package that it imports, wherever in it that is."""
    trees, found = modules(package), {}
    for name, tree in trees.items():
        found[name] = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                parent = f"root.{name}".rpartition(".")[0]
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
                for alias in node.names:
                    choices = [
                        f"{base}{end}" for base in (f"{source}.{alias.name}", source) for end in ("", ".__init__")
                    ]
                    found[name].add(next(choice[5:] for choice in choices if choice[5:] in trees))
    return found


def tier_of(module):
    matches = [
        (len(name), tier) for tier, names in enumerate(TIERS) for name in names if f"{module}.".startswith(f"{name}.")
    ]
    return max(matches)[1]


def test_the_imports_of_dtensor_dispatch_run_one_way():
    pairs = [(name, used) for name, all_used in imports("dtensor_dispatch").items() for used in all_used]
    assert len(pairs) > 50 and [(name, used) for name, used in pairs if tier_of(used) > tier_of(name)] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_no_modules_import_each_other(package):
    graph = imports(package)
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_every_include_is_in_the_main_file_and_nowhere_else():
    included = re.findall(r'^include "(.+)"', (NATIVE / "_native.pyx").read_text(), re.MULTILINE)
    paths = list(NATIVE.rglob("*.pxi"))
    generated = ["features.pxi", "reasons.pxi"]
    assert sorted(included) == sorted([*generated, *(path.relative_to(NATIVE).as_posix() for path in paths)])
    assert [
        path for path in NATIVE.parent.rglob("*.pxi") if re.search(r"^include ", path.read_text(), re.MULTILINE)
    ] == []


def native_code(folder):
    text = "\n".join(path.read_text() for path in FOLDERS[folder].glob("*.pxi"))
    return re.sub(r'""".*?"""|"[^"\n]*"|#[^\n]*', "", text, flags=re.DOTALL)


@pytest.mark.parametrize("folder", sorted(FOLDERS))
def test_native_code_calls_only_into_the_folders_below_it(folder):
    used = set(re.findall(r"(?<![.\w])\w+(?=[(.])", native_code(folder)))
    allowed = NATIVE_TIERS.get(folder, {"collectives", "ops", "boundary"})  # a new feature may use the engine
    for other in FOLDERS.keys() - {folder, "base", *allowed}:
        defined = set(re.findall(r"^(?:cdef |def |class )[^(:=\n]*?(\w+)[(:]", native_code(other), re.MULTILINE))
        assert defined and used & defined == set()


@pytest.mark.parametrize("package", ["dtensor_dispatch", "aot_glue"])
def test_private_attributes_of_others_are_read_only_in_the_binding_module(package):
    of_python = {"_replace", "_fields", "_value_"}
    found = [
        f"{name}: {ast.unparse(node)}"
        for name, tree in modules(package).items()
        if name.partition(".")[0] not in ("_torch", "_features")  # a feature keeps its own
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and re.match("_[a-zA-Z]", node.attr) and node.attr not in of_python
        if ast.unparse(node.value) not in ("self", "runpy")  # which is Python's own, and `_torch` would import torch
    ]
    assert found == []


def test_the_engines_native_code_names_no_private_attribute():
    folders = [name for name, path in FOLDERS.items() if path.parent == NATIVE]
    assert [word for folder in folders for word in re.findall(r"\._(?!_|replace)\w+", native_code(folder))] == []
