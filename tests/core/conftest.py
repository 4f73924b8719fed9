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
    """The CUDA kernels serve part of what the others do. A test says which refusal it expects; any other fails it."""
    expected = item.get_closest_marker("hopper") and item.get_closest_marker("cuda_refuses")
    if not expected:
        return (yield)
    (reason,) = expected.args
    try:
        yield
    except dispatch.Refusal as refusal:
        if reason in str(refusal):
            pytest.skip(f"the CUDA backend refuses, as expected: {reason}")
        raise
    pytest.fail(f"the CUDA backend served this, so remove the mark cuda_refuses({reason!r})")
