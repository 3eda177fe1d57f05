import pytest
import torch
from hypothesis import HealthCheck, settings

from pyig import ops
from pyig.ops.backend import EMULATED, is_built

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", help="run only the tests on this back end, which must be there")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", metafunc.config.getoption("backend") or present_backends(), indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("backend"):
        items[:] = [item for item in items if "backend" in item.fixturenames]


def present_backends():
    return [*ops.backends(), *[EMULATED] * is_built(EMULATED), *["cuda"] * ops.has_kernels("cuda")]


@pytest.fixture
def backend(request):
    """Runs a test on each back end of this machine, and gives the device for its tensors."""
    if request.param == "cuda":
        yield torch.device("cuda", torch.cuda.current_device())
        return
    with ops.use_backend(request.param):
        yield torch.device("cpu")


@pytest.fixture(params=[True, False], ids=["rectified", "gaussian"])
def rectified(request):
    return request.param


@pytest.fixture(autouse=True)
def _same_weights_in_any_order():
    torch.default_generator.manual_seed(0)
