import pytest
import torch

from attnmask.backends import cuda as cuda_backend
from tests.core.compare import Backend
from tests.core.conftest import pytest_runtest_call  # noqa: F401
from tests.cuda.emulation import Emulator, build
from tests.cuda.schedules import use_card


@pytest.fixture(scope="session")
def emulator(request):
    return Emulator(build(request.config.cache.mkdir("emulator")))


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.slow, id="emulated"), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def backend(request, monkeypatch):
    """backend="cuda", on the emulator or on a real card, with too few SMs for even a small call."""
    if request.param == "cpu":
        request.getfixturevalue("emulator").install(monkeypatch)
    elif reason := cuda_backend.unavailable(torch.device("cuda")):
        pytest.skip(reason)
    use_card(monkeypatch, multiprocessors=2)
    return Backend("cuda", torch.device(request.param), (torch.float16, torch.bfloat16))
