"""Where the kernels run: on the GPU if there is one, else in Triton's interpreter, or with --simulate as compiled."""

import contextlib
import hashlib
import os

import pytest
import torch

from attnmask.core import dispatch
from tests.core.compare import Backend
from tests.simulator import GPUS, simulating
from tests.watch import quick_interpreter

HAS_GPU = torch.cuda.is_available()
DTYPES = torch.float16, torch.bfloat16, torch.float32


def pytest_addoption(parser):
    parser.addoption("--simulate", choices=GPUS, help="run only the kernels' tests, as compiled for this GPU")
    parser.addoption("--sample", type=int, metavar="N", help="run a seeded sample of N of the tests")


def pytest_configure(config):
    if config.option.simulate:
        os.environ["TRITON_INTERPRET"] = "0"
    elif not HAS_GPU:
        os.environ.setdefault("TRITON_INTERPRET", "1")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def _belongs(item, simulated):
    """With --simulate, the tests that launch a kernel of that GPU. Without, all but those of the simulator alone."""
    if simulated is None:
        return "simulator" not in item.fixturenames
    if item.get_closest_marker("gpu"):
        return False
    if item.get_closest_marker("hopper"):
        return GPUS[simulated].capability == 90
    return item.get_closest_marker("triton") or "simulator" in item.fixturenames


def pytest_itemcollected(item):
    if "triton_backend" in item.fixturenames:
        item.add_marker("triton")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    simulated, sample = config.option.simulate, config.option.sample
    kept = [item for item in items if _belongs(item, simulated)]
    if sample is not None:  # by hash, so that each GPU gets its own and a new test displaces at most one
        kept = sorted(kept, key=lambda item: hashlib.sha256(f"{simulated}{item.nodeid}".encode()).digest())[:sample]
    kept = set(kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()  # many workers share one GPU


@pytest.fixture
def simulator(request):
    """The simulated GPU, on which CPU tensors then lie. A test that takes this runs only with --simulate."""
    simulated = GPUS[request.config.option.simulate]
    with simulating(simulated):
        yield simulated


@pytest.fixture
def open_backend(request):
    """A function from a backend's name to its `Backend`, which skips the test where that cannot run."""

    def opened(name):
        simulated = request.config.option.simulate is not None
        if simulated:
            request.getfixturevalue("simulator")
        on_gpu = HAS_GPU and name != "torch" and not simulated
        device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        if reason := dispatch.unavailable(name, device):
            (pytest.fail if simulated else pytest.skip)(reason)
        if name == "triton" and not on_gpu and not simulated:
            stack.enter_context(quick_interpreter())
            return Backend(name, device, (torch.float16, torch.float32), interpreted=True)
        return Backend(name, device, DTYPES[:2] if name == "cuda" else DTYPES)

    with contextlib.ExitStack() as stack:
        yield opened


@pytest.fixture
def triton_backend(open_backend):
    return open_backend("triton")
