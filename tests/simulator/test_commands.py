"""`python -m tests.simulator`, and through it the example that trains on the compiled kernels."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from attnmask.bench.suites import MAIN
from tests.simulator.count import sample_of
from tests.simulator.estimate import microseconds

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("simulator")]


def command(*arguments, status=0):
    child = subprocess.run(
        [sys.executable, "-m", "tests.simulator", *map(str, arguments)], cwd=ROOT, capture_output=True, text=True
    )
    assert child.returncode == status, child.stdout + child.stderr
    return child.stdout + child.stderr


@pytest.mark.parametrize(("backend", "dtype"), [("triton", "fp32"), ("cuda", "bf16")])
def test_the_example_trains_through_the_compiled_kernels(backend, dtype):
    output = command("run", "--backend", backend, "examples/train_packed.py", "--steps", 5, "--dtype", dtype)
    assert "matches masked SDPA's" in output
    launched = re.findall(r"(\d+) x (\w+)", output.partition("Launched on a simulated h100: ")[2])
    # Each of two layers has a forward and a backward pass in each step. Only C++ names are mangled.
    ours = [int(times) for times, name in launched if name.startswith("_Z") == (backend == "cuda")]
    assert sum(ours) >= 2 * 2 * 5 and 2 * 5 in ours


def test_a_script_gets_its_arguments_its_gpu_and_its_exit_status(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch, attnmask\n"
        "q = torch.zeros(1, 1, 4, 8)\n"
        "print(sys.argv[1:], attnmask.explain(q, q, q)['forward'].backend)\n"
        "attnmask.attention(*[q.half()] * 3, backend='cuda')\n"
    )
    output = command("run", "--gpu", "l40s", script, "--gpu", "x", status=1)
    assert "['--gpu', 'x'] triton" in output and "sm_89" in output


def test_counting_a_workload(tmp_path):
    output = command("count", "cross-700", "--lines", 1, "--json", tmp_path / "counts.json")
    w, results = MAIN["cross-700"], json.loads((tmp_path / "counts.json").read_text())["cross-700"]
    unmasked = 4 * w.batch * w.heads * w.q_len * w.kv_len * w.dim
    for backend in "triton", "cuda":
        forward, train = results[backend]["forward"], results[backend]["train"]
        assert 0 < forward["error"] < 0.01 and 0 < train["error"] < 0.01
        assert 0 < forward["microseconds"] < train["microseconds"]
        flops = forward["factor"] * sum(launch["tensor_flops"] for launch in forward["launches"])
        assert unmasked / 4 < flops < 1.5 * unmasked  # a quarter or more of the keys are present
    lead = 18 / min(results[backend]["forward"]["microseconds"] for backend in results)
    assert f"triton or cuda, forward: an estimated {lead:.2f}x" in output
    assert re.search(r"registers: .*\.py:\d+ \d+%", output)


def test_a_bad_workload_is_refused():
    assert "nonesuch" in command("count", "nonesuch", status=2)


def test_a_sample_stands_for_the_whole():
    whole = MAIN["cross-pixart"]
    sample, factor = sample_of(whole, most_flops=2e9)
    assert (sample.q_len, sample.kv_len, sample.group) == (whole.q_len, whole.kv_len, whole.group)
    share = sample.batch * sample.heads / (whole.batch * whole.heads)
    assert share <= 1 / 16 and 0.5 < factor * share < 2
    assert sample_of(whole, most_flops=1e15)[1] == 1


def test_the_estimate_has_the_fitted_weights():
    counts = {"instructions": 4.5e6, "tensor_flops": 5.6e9, "shared_passes": 2e5, "bytes_touched": 1.1e7}
    launch = {"blocks": 80, "threads": 256, "registers": 255, "shared_bytes": 200_000} | counts
    assert microseconds(launch) == pytest.approx(27.43, abs=0.01)
