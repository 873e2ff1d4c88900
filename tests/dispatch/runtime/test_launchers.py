"""Programs that `run` starts, and workers that are reached through the environment."""

import json
import os
import signal
import sys
import zipapp
from pathlib import Path

import pytest

from dtensor_dispatch._cli import run
from support.programs import FAKE_MESH, python, run_code

needs_hook = pytest.mark.skipif(not run._has_startup_hook(), reason="dtensor-dispatch is not installed")

TORCHRUN = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node", 2)
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
IS_ON = "import sys; print('dtensor_dispatch' in sys.modules and sys.modules['dtensor_dispatch'].is_enabled())"


@pytest.fixture
def job(tmp_path):
    script = FAKE_MESH.replace('"fake", rank=0, world_size=2, store=FakeStore()', '"gloo"')
    (tmp_path / "job.py").write_text(f"{script}\nx.full_tensor(), x.full_tensor()\ndist.destroy_process_group()")
    return tmp_path / "job.py"


@needs_hook
def test_the_variable_reaches_workers(job):
    done = python("-m", "torch.distributed.run", *TORCHRUN, job, DTENSOR_DISPATCH_AUTO="json")
    [facts] = map(json.loads, done.stdout.splitlines())
    assert facts["rank"] == 0 and facts["hits"]


@needs_hook
def test_a_command_passes_its_options_to_workers(job):
    options = ("--json", "--all-ranks", "--verify", "--strict")
    done = python("-m", "dtensor_dispatch", "run", *options, "torchrun", *TORCHRUN, job, PATH=PATH)
    reports = list(map(json.loads, done.stdout.splitlines()))
    assert sorted(facts["rank"] for facts in reports) == [0, 1]
    assert all(facts["hits"] and facts["verified"] for facts in reports)


@needs_hook
def test_a_shell_script_keeps_its_arguments_and_its_status(tmp_path):
    (tmp_path / "job.py").write_text(f"{FAKE_MESH}\nx + x")
    (script := tmp_path / "start").write_text(f'#!/bin/sh\n"{sys.executable}" "$1"\nexit 7')
    script.chmod(0o755)
    done = python("-m", "dtensor_dispatch", "run", "--verify", script, tmp_path / "job.py", check=False)
    assert done.returncode == 7 and "verify checked 2 plans" in done.stderr


@needs_hook
@pytest.mark.parametrize(
    "first",
    [
        "import torch.distributed.fsdp",
        "from torch.distributed.tensor.parallel import ColwiseParallel",
        "import torch._dynamo, torch.distributed.tensor",
        "import dtensor_dispatch as dd\nwith dd.enabled(strict=True): pass",
    ],
)
def test_however_dtensor_comes_to_be_imported(first):
    done = run_code(first, IS_ON, "print([*map(type, sys.meta_path)])", DTENSOR_DISPATCH_AUTO="strict")
    assert done.stdout.startswith("True") and "dtensor_dispatch" not in done.stdout


@needs_hook
def test_nothing_happens_without_the_variable_or_without_dtensor():
    assert run_code("import sys; print([name for name in sys.modules if name.startswith('dtensor')])").stdout == "[]\n"
    assert run_code("import sys; print('torch' in sys.modules)", DTENSOR_DISPATCH_AUTO=1).stdout == "False\n"
    assert run_code("import torch.distributed.tensor", IS_ON, DTENSOR_DISPATCH_AUTO=0).stdout == "False\n"
    assert "is ignored: it takes 1" in run_code("pass", DTENSOR_DISPATCH_AUTO="reprot").stderr


SELF_PORTRAIT = """
import atexit, multiprocessing, pickle, sys, threading

class Config: pass

def save(when):
    print(when, type(pickle.loads(pickle.dumps(Config()))), sys.modules["__mp_main__"].Config, sys.argv)

print(sys.path, sorted(globals()), __name__, __file__, __cached__, __package__, __builtins__, type(__loader__))
print(__spec__ and (__spec__.name, __spec__.origin), save.__code__.co_filename)
threading.Thread(target=lambda: (threading.main_thread().join(), save("in a thread"))).start()
atexit.register(save, "at exit")
exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("target", "ending", "status", "safe_path"),
    [
        ("./link.py", "raise ValueError", 1, ""),
        ("-m app", "sys.exit(7)", 7, ""),
        ("app", "raise KeyboardInterrupt", -signal.SIGINT, ""),
        ("app.zip", "pass", 0, "1"),
    ],
)
def test_run_starts_and_ends_a_program_as_python_does(tmp_path, target, ending, status, safe_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(SELF_PORTRAIT)
    (tmp_path / "link.py").symlink_to("app/__main__.py")
    zipapp.create_archive(tmp_path / "app", tmp_path / "app.zip")
    plain, ours = (
        python(*launcher, *target.split(), ending, check=False, cwd=tmp_path, PYTHONSAFEPATH=safe_path)
        for launcher in ((), ("-m", "dtensor_dispatch", "run", "--strict"))
    )
    assert plain.returncode == status and plain.stdout.count("__main__.Config") == 4
    assert (ours.returncode, ours.stdout) == (status, plain.stdout)
    # Importing torch may warn before the program starts.
    assert ours.stderr.partition("Traceback")[1:] == plain.stderr.partition("Traceback")[1:]
