import pytest
import torch

from attnmask import cuda_backend
from attnmask.cuda_backend import runtime
from tests.cuda.emulation import Emulator, build, poison_new_tensors


@pytest.fixture(scope="session")
def emulator(request):
    return Emulator(build(request.config.cache.mkdir("emulator")))


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Where backend="cuda" runs: on the emulator, or on a real card."""
    if request.param == "cpu":
        request.getfixturevalue("emulator").install(monkeypatch)
    elif reason := cuda_backend.unavailable(torch.device("cuda")):
        pytest.skip(reason)
    poison_new_tensors(monkeypatch)
    # On a tiny card, small calls take the paths of large ones.
    monkeypatch.setattr(runtime, "card", lambda device: runtime.Card(multiprocessors=2, l2_bytes=2**20))
    return torch.device(request.param)
