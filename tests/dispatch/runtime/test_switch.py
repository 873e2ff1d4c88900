import pytest
import torch
from torch.distributed.tensor import DTensor, Shard

import dtensor_dispatch
from support.dtensors import GRID, put
from support.programs import FAKE_MESH, run_code


def test_disable_restores_torch_and_counts_nothing(line):
    ours = dict(vars(DTensor))
    for _ in range(2):
        dtensor_dispatch.disable()
    put(GRID, line, Shard(0)).neg().full_tensor()
    stats = dtensor_dispatch.stats()
    assert not dtensor_dispatch.is_enabled() and (stats.hits, stats.misses, stats.fallbacks) == (0, 0, {})
    assert type(DTensor.to_local) is type(put) and vars(DTensor)["to_local"] is not ours["to_local"]


def test_blocks_nest_and_restore_on_an_error():
    code = """
        import dtensor_dispatch as dd
        try:
            with dd.enabled():
                with dd.enabled():
                    pass
                assert dd.is_enabled()
                raise KeyError
        except KeyError:
            assert not dd.is_enabled()
        assert dd.enable() and dd.enable()
        with dd.enabled():
            pass
        assert dd.is_enabled()
    """
    run_code(code)


def test_numpy_is_not_needed():
    code = """
        import dtensor_dispatch as dd
        dd.enable(strict=True)
        x + x, x + x
        dd.report()
    """
    output = run_code("import sys; sys.modules['numpy'] = None", FAKE_MESH, code).stdout
    assert "1 hits" in output and "off:" not in output


def test_import_touches_no_torch_and_the_api_works_while_off():
    code = """
        import sys, dtensor_dispatch as dd
        dd.disable(), dd.clear_cache(), dd.reset_stats(), dd.set_cache_limit(50)
        print("torch" in sys.modules, dd.stats().hits, dd.stats().limit)
    """
    assert run_code(code).stdout.split() == ["False", "0", "50"]


@pytest.mark.parametrize("value", ["0", "false", "Off", "NO"])
def test_the_environment_turns_us_off(monkeypatch, value):
    dtensor_dispatch.disable()
    monkeypatch.setenv("DTENSOR_DISPATCH", value)
    assert not dtensor_dispatch.enable(strict=True) and not dtensor_dispatch.is_enabled()


def test_an_untested_torch_warns_once_and_can_be_tried():
    code = f"""
        import os, warnings, pytest, dtensor_dispatch as dd
        from dtensor_dispatch._runtime import support
        support.TESTED_TORCH = ("2.0",)
        with pytest.raises(RuntimeError, match="is untested"):
            dd.enable(strict=True)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            assert not dd.enable() and not dd.enable()
        [message] = [str(warning.message) for warning in seen]
        assert {torch.__version__!r} in message and "DTENSOR_DISPATCH_ALLOW_UNTESTED_TORCH" in message
        assert (x + x).to_local().sum() == 8
        os.environ["DTENSOR_DISPATCH_ALLOW_UNTESTED_TORCH"] = "1"
        assert dd.enable()
    """
    run_code(FAKE_MESH, code)
