import pytest
import torch

import dtensor_dispatch


@pytest.fixture(scope="session")
def device_type():
    if not torch.cuda.is_available():
        pytest.skip(f"needs a CUDA GPU, and torch {torch.__version__} finds none")
    with dtensor_dispatch.enabled(strict=True):  # builds here, where no test's time limit runs
        return "cuda"


@pytest.fixture(params=["nccl", "gloo", "fake"])
def backend(request):
    """NCCL has two ranks if there are two GPUs, and otherwise one. The two gloo ranks share a GPU."""
    return request.param


@pytest.fixture(params=["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def attention_kernel(request, device_type):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("attention in bfloat16 needs a GPU of compute capability 8.0 or more")
    return request.param


@pytest.fixture(params=["default", "reduce-overhead"])
def compile_options(request):
    return {"mode": request.param}
