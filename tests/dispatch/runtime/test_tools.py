import json
import textwrap

import pytest

import dtensor_dispatch
from support.programs import FAKE_MESH, python

TOOL = ("-m", "dtensor_dispatch")


@pytest.mark.parametrize("as_module", [False, True])
def test_run_keeps_argv_path_and_exit_status(tmp_path, as_module):
    (tmp_path / "job.py").write_text(f"{FAKE_MESH}\nimport sys\nx + x\nprint(sys.path[0], *sys.argv)\nsys.exit(7)")
    target = ("-m", "job") if as_module else (tmp_path / "job.py",)
    done = python(
        *TOOL, "run", "--report", "--verify", *target, "--report", "-m", check=False, cwd=tmp_path if as_module else "/"
    )
    first, report = done.stdout.split("\n", 1)
    assert done.returncode == 7 and first.split() == [str(tmp_path), str(tmp_path / "job.py"), "--report", "-m"]
    assert "2 misses" in report and "verify checked 2 plans" in report


def test_run_under_torchrun_reports_on_rank_0(tmp_path):
    script = FAKE_MESH.replace('"fake", rank=0, world_size=2, store=FakeStore()', '"gloo"')
    (tmp_path / "job.py").write_text(f"{script}\nx.full_tensor()\ndist.destroy_process_group()")
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node", 2)
    [line] = python(*torchrun, *TOOL, "run", "--json", tmp_path / "job.py").stdout.splitlines()
    assert json.loads(line)["rank"] == 0 and json.loads(line)["misses"]


def test_run_reaches_spawned_workers(tmp_path):
    worker = textwrap.indent(f"{FAKE_MESH.replace('rank=0', 'rank=rank')}\nx + x\ndist.destroy_process_group()", "    ")
    main = "if __name__ == '__main__':\n    import torch\n    torch.multiprocessing.spawn(work, nprocs=2)"
    (tmp_path / "job.py").write_text(f"def work(rank):{worker}\n{main}")
    lines = python(*TOOL, "run", "--json", "--all-ranks", tmp_path / "job.py").stdout.splitlines()
    assert sorted((facts["rank"], facts["misses"]) for facts in map(json.loads, lines)) == [(0, 2), (1, 2)]


def test_doctor_passes_here_and_says_what_to_fix_elsewhere(tmp_path):
    assert "ok    self-check" in python(*TOOL, "doctor").stdout
    sick = python(*TOOL, "doctor", check=False, CXX="no-such-compiler", DTENSOR_DISPATCH_CACHE_DIR=tmp_path)
    assert sick.returncode == 1 and "FAIL  compiler" in sick.stdout and "Set CXX" in sick.stdout


def test_help_version_and_bad_usage():
    assert "doctor" in python(*TOOL, "--help").stdout
    assert python(*TOOL, "--version").stdout.split() == ["dtensor-dispatch", dtensor_dispatch.__version__]
    for arguments, message in ((["run"], "needs a script"), (["run", "missing.py"], "no script at missing.py")):
        done = python(*TOOL, *arguments, check=False)
        assert done.returncode == 2 and message in done.stderr
