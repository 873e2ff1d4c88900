import pytest
import torch

from support.programs import run_code
from support.ranks import PRELOADED


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch, but no GPU")
def test_what_the_ranks_preload_leaves_cudas_driver_alone():
    """A process that is forked after the driver has started cannot use a GPU."""
    spy = "import torch; torch._C._cuda_getDeviceCount = lambda: print('asked') or 0"
    assert run_code(spy, f"import {', '.join(PRELOADED)}").stdout == ""
