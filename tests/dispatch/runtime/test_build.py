"""The build cache. A stand-in compiler copies the real module, so that each build is quick."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dtensor_dispatch._build import cache, loading, sources, toolchain
from support.programs import FAKE_MESH, python, run_code

pytestmark = pytest.mark.skipif(not sources.shipped_translation(), reason="needs the installed package's C++")


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Returns a function that installs a compiler with some extra shell code, and the log of its runs."""
    real, script, log = loading.build(), tmp_path / "compiler", tmp_path / "log"
    monkeypatch.setenv("DTENSOR_DISPATCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", str(script))

    def install(extra=""):
        copy = f'while [ "$1" != -o ]; do shift; done; cp {real} "$2"'
        script.write_text(f"#!/bin/sh\necho run >> {log}\n{extra}\n{copy}\n")
        script.chmod(0o755)
        return log

    return install


def test_ranks_that_start_together_build_once(compiler):
    log = compiler("sleep 2")
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: python("-m", "dtensor_dispatch", "build"), range(3)))
    assert log.read_text() == "run\n" and sum(run.stderr.count("building") for run in runs) == 1


def test_a_built_module_needs_no_compiler_or_lock(compiler, monkeypatch):
    compiler()
    path = loading.build()
    monkeypatch.setenv("CXX", "missing")
    monkeypatch.setattr(cache, "lock", None)
    assert loading.build() == path


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:5000], lambda data: data[::-1]])
def test_a_damaged_file_costs_one_rebuild(compiler, damage):
    log = compiler()
    path = loading.build()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert loading.build().read_bytes() == whole and log.read_text().count("run") == 2


def test_a_killed_build_costs_one_rebuild(compiler):
    compiler("kill -9 $PPID; exit 1")
    killed = subprocess.run([sys.executable, "-m", "dtensor_dispatch", "build"], capture_output=True, timeout=120)
    assert killed.returncode == -signal.SIGKILL
    compiler()
    path = loading.build()
    assert cache.modules(loading.cache_key()) == [path]


@pytest.mark.parametrize("fact", ["__version__", "git_version", "compiled_with_cxx11_abi"])
def test_another_torch_gets_another_module(monkeypatch, fact):
    before = loading.cache_key()
    monkeypatch.setattr(torch.version if fact == "git_version" else torch, fact, lambda: False)
    assert loading.cache_key() != before


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("CXX", "no-such-compiler", "no-such-compiler.*not found.*Set CXX"),
        ("DTENSOR_DISPATCH_CACHE_DIR", "/dev/null/cache", "cannot be used.*Set DTENSOR_DISPATCH_CACHE_DIR"),
        ("UNUSED", "", "(?s)build failed.*error: out of luck.*Set CXX"),
        ("DTENSOR_DISPATCH_CXXFLAGS", "-DNAME='open", "CXXFLAGS cannot be read.*Correct or unset"),
    ],
)
def test_a_failure_names_its_cause_and_remedy(compiler, monkeypatch, variable, value, message):
    compiler("echo 'error: out of luck' >&2; exit 1")
    monkeypatch.setenv(variable, value)
    with pytest.raises(RuntimeError, match=message):
        loading.build()


@pytest.mark.parametrize(
    ("flags", "failure", "remedy"),
    [
        ("", "echo 'fatal error: fmt/format.h: No such file or directory' >&2", "Install a torch that comes with"),
        ("", "echo 'fatal error: Killed signal terminated program cc1plus' >&2", "out of memory"),
        ("", "kill -9 $$", "out of memory"),
        ("", "echo 'error: writing: No space left on device' >&2", "Set DTENSOR_DISPATCH_CACHE_DIR"),
        ("", "echo 'error: no member named x' >&2", "report this as a bug"),
        ("-Werror", "echo 'error: unused variable' >&2", "Correct or unset DTENSOR_DISPATCH_CXXFLAGS"),
    ],
)
def test_a_working_compiler_is_not_blamed(compiler, monkeypatch, flags, failure, remedy):
    compiler(f'case "$*" in *_native.cpp*) {failure}; exit 1;; esac')
    monkeypatch.setenv("DTENSOR_DISPATCH_CXXFLAGS", flags)
    with pytest.raises(RuntimeError, match=remedy) as raised:
        loading.build()
    assert "Set CXX" not in str(raised.value)


def test_headers_come_from_the_package_or_else_from_the_prefix(compiler, monkeypatch, tmp_path):
    def add_headers(root):
        for name in ("ATen/core", "pybind11"):
            (root / "include" / name).mkdir(parents=True)
        (root / "include/ATen/core/Tensor.h").touch()

    def arguments():
        toolchain.compile_module(tmp_path)
        return (tmp_path / "arguments").read_text().split()

    compiler(f'echo "$*" > {tmp_path}/arguments')
    package, prefix = tmp_path / "torch", tmp_path / "conda"
    monkeypatch.setattr(torch, "__file__", str(package / "__init__.py"))
    monkeypatch.setattr(sys, "base_prefix", str(prefix))
    with pytest.raises(RuntimeError, match=f"headers are not in {package}/include or {prefix}/include.*Install a"):
        arguments()
    add_headers(prefix)
    assert {f"-I{prefix}/include", f"-L{package}/lib"} <= set(arguments())
    add_headers(package)
    assert {f"-I{prefix}/include", f"-I{package}/include"} & set(arguments()) == {f"-I{package}/include"}


def test_enabling_asks_cuda_nothing(compiler):
    """A process that has started CUDA's driver cannot use it after a fork, or choose its devices any more."""
    log = compiler()
    code = """
        import sys, traceback, torch.distributed.tensor

        def spy(*args):
            print(*traceback.format_stack())
            return 0

        torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = spy
        torch.accelerator.is_available = torch.accelerator.device_count = spy
        if torch.version.cuda:  # torch takes this name as the sign of a CUDA build
            torch._C._cuda_getDeviceCount = spy
        import dtensor_dispatch
        dtensor_dispatch.enable(strict=True)
        print("torch.utils.cpp_extension" in sys.modules)  # which asks only in a CUDA build of torch
    """
    assert run_code(code).stdout == "False\n" and log.read_text() == "run\n"


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, None], ids=["no flock", "no locks", "local locks"])
def test_builds_that_no_lock_keeps_apart_leave_each_other_alone(compiler, monkeypatch, tmp_path, code):
    def flock(*_):
        if code:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(cache, "_LONGEST_WAIT", 0.5)  # without flock, filelock may lock by making a file
    compiler(f"if mkdir {tmp_path}/first; then until [ -e {tmp_path}/go ]; do sleep 0.05; done; fi")
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(loading.build)
        try:
            wait_for(tmp_path / "first")
            quick = loading.build()
            in_use = quick.stat().st_ino
        finally:
            (tmp_path / "go").touch()
    assert slow.result() == quick and quick.stat().st_ino == in_use


def test_an_abandoned_build_is_swept_only_once_it_is_old(compiler):
    compiler()
    running, old = (cache.folder() / f"{loading.cache_key()}-elsewhere-4194000-{name}.tmp" for name in "ab")
    running.mkdir(parents=True), old.mkdir()
    os.utime(old, (0, 0))
    loading.build()
    assert running.exists() and not old.exists()


def test_ranks_do_not_fail_one_after_another(compiler, tmp_path):
    # The first build fails once both others have had time to wait. Each of theirs ends only when the other has begun.
    others = f"touch {tmp_path}/began$$; until [ $(ls {tmp_path} | grep -c began) = 2 ]; do sleep 0.05; done"
    script = f"if mkdir {tmp_path}/first; then sleep 2; else timeout 20 sh -c '{others}' && touch {tmp_path}/met; fi"
    compiler(f'case "$*" in *_native.cpp*) {script}; exit 1;; esac')
    with ThreadPoolExecutor(3) as pool:
        assert all(future.exception() for future in [pool.submit(loading.build) for _ in range(3)])
    assert (tmp_path / "met").exists() and len(list(tmp_path.glob("began*"))) == 2


@pytest.fixture
def needs_a_newer_libc(tmp_path):
    """The real module, changed to ask for a version of a symbol that no libc has."""
    data, path = loading.build().read_bytes(), tmp_path / "newer.so"
    path.write_bytes(data.replace(b"GLIBC_2.14\0", b"GLIBC_9.14\0").replace(b"GLIBC_2.17\0", b"GLIBC_9.17\0"))
    return path


def test_a_module_that_does_not_load_here_is_built_again_and_kept(needs_a_newer_libc, compiler):
    compiler(f'while [ "$1" != -o ]; do shift; done; cp {needs_a_newer_libc} "$2"; exit')
    theirs = loading.build()
    done = run_code("import dtensor_dispatch; print(dtensor_dispatch.enable())")
    assert done.stdout.split() == ["False"] and "GLIBC_9" in done.stderr and "Set CXX to one that" in done.stderr

    log = compiler()
    log.unlink()
    [ours] = {python("-m", "dtensor_dispatch", "build").stdout.strip() for _ in range(2)}
    assert ours != str(theirs) and theirs.exists() and log.read_text() == "run\n"


def test_a_timeout_during_the_build_is_not_taken_for_its_failure(compiler):
    def expire(*_):
        raise TimeoutError("time is up")

    compiler("kill -USR1 $PPID; exec sleep 60")
    before = signal.signal(signal.SIGUSR1, expire)
    try:
        with pytest.raises(TimeoutError, match="time is up"):
            loading.build()
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_without_a_compiler_the_program_runs_on_stock(compiler):
    code = "import dtensor_dispatch as dd; print(dd.enable(), dd.enable(), (x + x).to_local().sum().item())"
    done = run_code(FAKE_MESH, code)
    assert done.stdout.split() == ["False", "False", "8.0"] and done.stderr.count("Running on stock") == 1
