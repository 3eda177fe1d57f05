import pytest
import torch
from hypothesis import HealthCheck, settings

from pyig import ops

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=ops.backends())
def backend(request):
    """Runs a test on each back end of this machine, and gives the device for its tensors."""
    with ops.use_backend(request.param):
        yield torch.device("cpu")


@pytest.fixture(params=[True, False], ids=["rectified", "gaussian"])
def rectified(request):
    return request.param
