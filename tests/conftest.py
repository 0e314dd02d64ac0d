import gc

import pytest
import torch
import warp as wp
from hypothesis import HealthCheck, settings

import simstate_envs  # noqa: F401
from grids import spare_cases
from learning import torch_left_as_it_was

wp.config.log_level = wp.LOG_WARNING
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

CUDA = pytest.mark.cuda


def pytest_addoption(parser):
    parser.addoption("--whole-grids", action="store_true", help="run every case of a `grid` test")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--whole-grids"):
        spare = spare_cases(items)
        config.hook.pytest_deselected(items=spare)
        items[:] = [item for item in items if item not in spare]
    # One worker starts on MuJoCo Warp's tests, so that no two compile the same kernels.
    items.sort(key=lambda item: "mujoco_warp" not in item.name)


def pytest_collection_finish():
    """Spares every later garbage collection a walk through all of torch and Warp."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=CUDA)])
def device(request):
    return request.param


@pytest.fixture(params=["warp", "torch"])
def backend(request):
    return request.param


@pytest.fixture(
    params=[
        pytest.param({"device": "cpu", "engine": "mujoco"}, id="mujoco"),
        pytest.param({"device": "cpu", "engine": "mujoco_warp"}, id="mujoco_warp"),
        pytest.param({"device": "cuda", "engine": "mujoco_warp"}, id="cuda", marks=CUDA),
    ]
)
def physics(request):
    """The keywords for each engine on each device that it runs on."""
    return request.param


@pytest.fixture
def setup(physics, backend):
    """The keywords for each engine, device and backend."""
    return {**physics, "backend": backend}


@pytest.fixture
def learner():
    """For a test that seeds a learner: torch's global settings are put back afterwards."""
    with torch_left_as_it_was():
        torch.set_num_threads(1)  # tests run side by side
        yield
