"""Every test that takes `backend` runs on each backend: Triton in its interpreter, where there is no GPU."""

import pytest
import torch

from attnmask.core import dispatch
from tests.core.compare import Backend
from tests.watch import watched_interpreter

GPU = torch.cuda.is_available()


def _open(name, on_gpu):
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    if reason := dispatch.unavailable(name, device):
        pytest.skip(reason)
    if name == "triton" and not on_gpu:
        with watched_interpreter():
            yield Backend(name, device, (torch.float16, torch.float32))
    else:
        yield Backend(name, device, (torch.float16, torch.bfloat16, torch.float32)[: 2 if name == "cuda" else 3])


@pytest.fixture(params=["torch", "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    yield from _open(request.param, GPU and request.param != "torch")


@pytest.fixture
def triton_backend():
    yield from _open("triton", GPU)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except dispatch.Refusal as refusal:  # the CUDA kernels serve part of what the others do
        if "backend='cuda'" in str(refusal):
            pytest.skip(str(refusal))
        raise
