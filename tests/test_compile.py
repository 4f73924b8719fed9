"""Every kernel and tile setting compiles for every supported GPU, within its memory. No GPU is needed.

Each case runs in a process of its own, since Triton's interpreter cannot be switched off once it is on.
"""

import itertools
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

CASES = ("each_tile", "features", "windows", "planners")


def run_in_child(module, *arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    assert child.returncode == 0, child.stdout[-2000:] + child.stderr[-6000:]


@pytest.mark.slow
@pytest.mark.parametrize(("case", "gpu"), [*itertools.product(CASES, ("l40s", "h100", "b200")), ("each_tile", "a100")])
def test_compiles_and_fits(gpu, case):
    run_in_child("tests.compile_cases", gpu, case)


@pytest.mark.parametrize(
    "case", ["fast_path", "new_sizes_compile_nothing", pytest.param("keep_their_registers", marks=pytest.mark.slow)]
)
def test_on_hopper(case):
    run_in_child("tests.compile_cases", "h100", case)
