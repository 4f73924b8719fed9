"""A refusal by the CUDA backend passes for a skip only where the test names it."""

from types import SimpleNamespace

import pytest

from attnmask.core.dispatch import Refusal
from tests.core.conftest import pytest_runtest_call


@pytest.mark.parametrize(
    ("expected", "refusal", "outcome"),
    [
        ("no bias", "it takes no bias", pytest.skip.Exception),
        ("no bias", "it serves nothing", Refusal),
        (None, "it takes no bias", Refusal),
        ("no bias", None, pytest.fail.Exception),
    ],
)
def test_the_outcome(expected, refusal, outcome):
    marks = {"hopper": pytest.mark.hopper, "cuda_refuses": expected and pytest.mark.cuda_refuses(expected)}
    hook = pytest_runtest_call(SimpleNamespace(get_closest_marker=marks.get))
    next(hook)
    with pytest.raises(BaseException) as raised:
        hook.throw(Refusal(refusal)) if refusal else next(hook)
    assert raised.type is outcome
