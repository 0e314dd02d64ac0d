"""The fixtures, and how a run is set up.

No library is imported at the top: the process that only hands out tests would keep its workers
waiting for seconds.
"""

import gc
import os
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from grids import spare_cases
from startup import sitecustomize

CUDA = pytest.mark.cuda
# The folders whose tests take longest, because they start processes.
SLOW_FOLDERS = ("docs", "scripts", "train", "verification", "compute", "cli")
collect_ignore = ["peers"]  # for `make test-peers`, which installs what they need


def pytest_addoption(parser):
    parser.addoption("--whole-grids", action="store_true", help="run every case of a `grid` test")


def pytest_configure(config):
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # or torch's idle threads would spin
    if sitecustomize.SHARED_FOLDER not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="simstate-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ[sitecustomize.SHARED_FOLDER] = folder.name


def pytest_collection():
    """Sets Warp up before simstate defines a kernel."""
    gc.disable()  # imports make no garbage
    import torch
    import warp as wp

    wp.config.log_level = wp.LOG_WARNING
    if os.name == "posix" and not torch.cuda.is_available():
        sitecustomize.install()
        folder = str(Path(sitecustomize.__file__).parent)
        sys.path.append(folder)  # some children get this as their PYTHONPATH
        paths = filter(None, [folder, os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        gc.set_threshold(10_000, 5, 5)
    import simstate_envs  # noqa: F401


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--whole-grids"):
        spare = spare_cases(items)
        config.hook.pytest_deselected(items=spare)
        items[:] = [item for item in items if item not in spare]
    items[:] = longest_first(items)


def longest_first(items):
    """Each of two workers takes one half. One starts on MuJoCo Warp, the other on processes."""
    compiling, slow, quick = [], [], []
    for item in items:
        if "mujoco_warp" in item.name:
            compiling.append(item)
        else:
            (slow if item.path.parent.name in SLOW_FOLDERS else quick).append(item)
    middle = max(len(items) // 2 - len(compiling), 0)
    return [*compiling, *quick[:middle], *slow, *quick[middle:]]


def pytest_collection_finish():
    """Spares every later garbage collection a walk through all of torch and Warp."""
    gc.freeze()
    gc.enable()


def pytest_runtest_setup(item):
    import torch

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
    import torch

    from learning import torch_left_as_it_was

    with torch_left_as_it_was():
        torch.set_num_threads(1)  # tests run side by side
        yield


@pytest.fixture(scope="module")
def browser():
    """One Chromium for all of a module's tests."""
    from viewer.browser import chromium

    with chromium() as started:
        yield started


@pytest.fixture
def open_tab(browser):
    """A function that opens an address in a `Tab`, which is closed after the test."""
    from viewer.browser import Tab

    with ExitStack() as tabs:
        yield lambda url, **options: tabs.enter_context(closing(Tab(browser, url, **options)))
