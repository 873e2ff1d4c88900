"""An accelerator called "sim", for machines that have none. `install()` changes the process for good."""

import contextlib
import ctypes
import functools
import gc
import shlex
import subprocess
import types
from pathlib import Path

import torch

from dtensor_dispatch._build import cache, toolchain

SOURCE = Path(__file__).with_name("device.cpp")
_HALF_PRECISION_OPS = ("linear", "matmul", "mm", "addmm", "bmm", "scaled_dot_product_attention")


@functools.cache
def build():
    """The device's library for this torch, compiled now unless the build cache has it."""
    from torch.utils import cpp_extension

    key = "sim" + cache.digest(f"{torch.__version__}{torch.version.git_version}{SOURCE.read_text()}".encode())
    with cache.lock(key):
        if found := cache.modules(key):
            return found[0]
        with cache.workspace(key) as folder:
            abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
            command = [*toolchain.find_compiler(), "-std=c++20", "-shared", "-fPIC", "-w", abi, str(SOURCE)]
            command += [f"-I{path}" for path in cpp_extension.include_paths()]
            command += [f"-L{path}" for path in cpp_extension.library_paths()]
            command += ["-lc10", "-ltorch_cpu", "-o", str(folder / "device.so")]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, f"{shlex.join(command)}\n{done.stderr}"
            return cache.publish(key, folder / "device.so")


def peak_on_the_host():
    """Count the CPU's tensors from now on. Return a function that gives the most bytes that a call held at once."""
    library = ctypes.CDLL(str(build()))
    library.memory_allocated.restype = library.max_memory_allocated.restype = ctypes.c_int64
    library.count_host_memory()

    def peak_of(call):
        gc.collect()
        library.reset_peak_memory_stats()
        before = library.memory_allocated()
        call()
        return library.max_memory_allocated() - before

    return peak_of


def install(path):
    """Load the library that `build` returned, and add `torch.sim`, which is shaped like `torch.cuda`."""
    library = ctypes.CDLL(str(path))
    library.take_log.restype = ctypes.c_char_p
    library.memory_allocated.restype = library.max_memory_allocated.restype = ctypes.c_int64
    library.random_state.restype = ctypes.POINTER(ctypes.c_char * 16)
    random_state = torch.frombuffer(library.random_state().contents, dtype=torch.uint8)

    def manual_seed(seed):
        random_state.view(torch.int64).copy_(torch.tensor([seed, 0]))

    module = types.ModuleType("torch.sim")
    vars(module).update(
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: contextlib.nullcontext(),
        synchronize=lambda device=None: None,
        Stream=functools.partial(torch.Stream, "sim"),
        Event=functools.partial(torch.Event, "sim"),
        stream=_on_stream,
        current_stream=torch.accelerator.current_stream,
        manual_seed=manual_seed,
        manual_seed_all=manual_seed,
        get_rng_state=lambda device=None: random_state.clone(),
        set_rng_state=lambda state, device=None: random_state.copy_(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        memory_allocated=library.memory_allocated,
        max_memory_allocated=library.max_memory_allocated,
        reset_peak_memory_stats=library.reset_peak_memory_stats,
        add_to_log=lambda what: library.add_to_log(what.encode()),
        take_log=lambda: _parse_log(library.take_log().decode()),
        autocast_kernels=_register_autocast(),
    )
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", module)


def _parse_log(text):
    lines = (line.split("\t") for line in text.splitlines())
    return [(what, on_main == "1", *map(int, streams)) for what, on_main, *streams in lines]


@contextlib.contextmanager
def _on_stream(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def _register_autocast():
    key = torch.DispatchKey.AutocastPrivateUse1

    def in_half_precision(op, *args, **kwargs):
        def cast(value):
            is_float = isinstance(value, torch.Tensor) and value.dtype is torch.float32
            return value.to(torch.get_autocast_dtype("sim")) if is_float else value

        with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(key)):
            return op(*map(cast, args), **kwargs)

    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, key.name)
    for name in _HALF_PRECISION_OPS:
        aten.impl(name, functools.partial(in_half_precision, getattr(torch.ops.aten, name).default), key.name)
    return others, aten
