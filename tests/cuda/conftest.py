import pytest

from tests.cuda.schedules import use_gpu


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.hopper)])
def backend(open_backend, monkeypatch):
    """backend="cuda", on a real or a simulated Hopper GPU, with too few SMs for even a small call."""
    opened = open_backend("cuda")
    use_gpu(monkeypatch, sms=2)
    return opened
