"""Every test that takes `backend` runs on each backend."""

import pytest

from attnmask.core import dispatch


@pytest.fixture(
    params=["torch", pytest.param("triton", marks=pytest.mark.triton), pytest.param("cuda", marks=pytest.mark.hopper)]
)
def backend(request, open_backend):
    return open_backend(request.param)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except dispatch.Refusal as refusal:  # the CUDA kernels serve part of what the others do
        if "backend='cuda'" in str(refusal):
            pytest.skip(str(refusal))
        raise
