"""The emulator notices the mistakes that it is trusted to notice."""

import ctypes
from pathlib import Path

import pytest
import torch

from tests.cuda.emulation import compile_with_emulator

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    target = tmp_path_factory.mktemp("faults") / "faults.so"
    compile_with_emulator([Path(__file__).with_name("faults.cu")], target)
    library = ctypes.CDLL(str(target))
    library.run.restype = ctypes.c_char_p
    x, _, out = torch.randint(-3, 4, (3, 64, 64)).half()
    addresses = [ctypes.c_size_t(tensor.data_ptr()) for tensor in (x, out)]
    for address in addresses:
        library.emulator_allow(address, ctypes.c_size_t(x.nbytes))

    def run(fault):
        error = library.run(*addresses, fault.encode()).decode()
        return error or ("right" if torch.equal(out, x @ x.T) else "wrong")

    return lambda fault: {run(fault) for _ in range(50)}


def test_a_sound_kernel_is_always_right(outcomes):
    assert outcomes("") == {"right"}


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        ("expects too much", "deadlock"),
        ("reads past the end", "out of bounds"),
        ("shuffles with half a warp", "a warp is split"),
        ("skips the wait for a copy", "wrong"),
        ("skips the wait for a product", "wrong"),
        ("skips the fence", "wrong"),
        ("skips the barrier", "wrong"),
        ("reuses a slot early", "wrong"),
    ],
)
def test_a_mistake_shows(outcomes, fault, symptom):
    assert any(symptom in outcome for outcome in outcomes(fault))
