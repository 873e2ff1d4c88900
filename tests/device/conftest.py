"""Tests of what only an accelerator shows. Here they run on the simulated one, and tests/gpu runs them on CUDA."""

import pytest


@pytest.fixture
def device_type():
    return "sim"


@pytest.fixture(params=["gloo", "fake"])
def backend(request):
    return request.param


@pytest.fixture
def attention_kernel():
    return "MATH"


@pytest.fixture
def compile_options():
    return {"backend": "aot_eager"}
