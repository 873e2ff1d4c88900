"""What was found on this machine, and what to do about each problem."""

import platform
import shlex
import sys
import warnings
from collections.abc import Callable
from typing import Any

from .._build import loading, toolchain
from .._errors import Unavailable
from .._report.stats import stats
from .._runtime import support
from .._runtime.switch import enabled, features_off, is_enabled


def doctor() -> bool:
    """Print one line for each check, and return whether the loop works."""
    print(f"ok    python: {platform.python_version()} on {platform.platform()}")
    switched, has_torch = _check("switch", _switch), _check("torch", _torch_found)
    _check("compiler", lambda: shlex.join(toolchain.find_compiler()))
    built = has_torch and _check("cache", lambda: str(loading.load().__file__))
    works = switched and built and _check("self-check", _self_check)
    if switched and (works or not has_torch) and "torch" in sys.modules:  # a failed build is not tried again
        _note_limits()
    return works


def _note_limits() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it has been said that the loop cannot run
        with enabled():
            off, is_on = features_off(), is_enabled()
    for feature, why in off.items():
        if feature.is_for_this_torch():
            print(f"off   {feature.name}: {why}")
    if is_on:
        from .. import _torch

        for limit in _torch.LIMITS:
            print(f"note  on this torch: {limit}")


def _check(name: str, probe: Callable[[], str]) -> bool:
    try:
        print(f"ok    {name}: {probe()}", flush=True)
    except Unavailable as problem:
        print(f"FAIL  {name}: {problem.cause}\n      {problem.remedy}", flush=True)
        return False
    return True


def _switch() -> str:
    if support.turned_off():
        raise Unavailable("DTENSOR_DISPATCH turns the loop off", "Unset DTENSOR_DISPATCH.")
    return "DTENSOR_DISPATCH allows the loop"


def _torch_found() -> str:
    try:
        import torch
    except ImportError as error:
        raise Unavailable(f"torch does not import ({error})", support.USE_TESTED) from error
    support.check_platform()
    return f"{torch.__version__} in {torch.__path__[0]}"


def _self_check() -> str:
    import torch

    with enabled(strict=True, verify=True):
        from .. import _torch
        from .._torch import decisions

        with decisions.mesh_of_twins() as mesh:
            for _ in range(2):
                local = torch.linspace(0, 1, 6).view(2, 3).requires_grad_()
                sharded: Any = _torch.DTensor.from_local(local, mesh, [_torch.Shard(0)])
                results = (sharded * 2).sin().to_local(), (local * 2).sin()
                ours, plain = ((result, *torch.autograd.grad(result.sum(), local)) for result in results)
                right = all(map(torch.equal, ours, plain))
        counted, is_changed = stats(), any(feature.is_for_this_torch() for feature in features_off())
    if not right or (not is_changed and (not counted.hits or counted.fallbacks)):
        raise Unavailable(f"results match: {right}; {counted}", "Set DTENSOR_DISPATCH=0, and report this as a bug.")
    return f"{counted.hits} calls were replayed, with the results of plain tensors"
