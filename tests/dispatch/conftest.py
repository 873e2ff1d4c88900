import pytest

import dtensor_dispatch


@pytest.fixture(autouse=True)
def switched_on():
    with dtensor_dispatch.enabled(strict=True):
        dtensor_dispatch.reset_stats()
        yield


@pytest.fixture
def uncorrected(switched_on):
    """For a comparison with stock that includes calls which stock gets wrong."""
    with dtensor_dispatch.enabled(strict=True, corrections=False):
        yield
