"""Triton's first use in a process: loading a kernel, on this version's launcher or another's, or with no compiler."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler.compiler import CompiledKernel

from attnmask.triton_kernels.launch import Int64, Launch
from tests.simulator.build import libcuda

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("simulator")


class Pointers(NamedTuple):
    out: torch.Tensor
    absent: None = None


class Numbers(NamedTuple):
    small: int
    large: Int64


@triton.jit
def write(at, layout, config: tl.constexpr):
    tl.store(at.out + tl.program_id(0), layout.large + layout.small * tl.program_id(0) + config)


def writes_rightly(launch):
    out = torch.zeros(3, dtype=torch.long)
    launch(Pointers(out), CPU)
    return out.tolist() == [2**40 + launch.config + 16 * block for block in range(3)]


def new_launch(config=0):
    return Launch(write, 3, Numbers(16, 2**40), config)


def test_only_the_first_launch_takes_the_public_path(monkeypatch):
    launch = new_launch()
    assert writes_rightly(launch)
    monkeypatch.delattr(CompiledKernel, "__getitem__")
    assert writes_rightly(launch)


def test_a_launcher_with_other_arguments_is_left_to_triton(monkeypatch):
    """This Triton's public launch and its launcher have agreed on one more argument."""
    real_launcher = CompiledKernel.run.fget

    def launcher(self):
        def run(news, *arguments):
            assert news == "new"
            real_launcher(self)(*arguments)

        return run

    def public_launch(self, grid):
        self._init_handles()
        handles = self.function, self.packed_metadata, None, None, None
        return lambda *arguments: self.run("new", *grid, 0, *handles, *arguments)

    monkeypatch.setattr(CompiledKernel, "run", property(launcher))
    monkeypatch.setattr(CompiledKernel, "__getitem__", public_launch)
    launch = new_launch()
    assert all(writes_rightly(launch) for _ in range(3))


@pytest.mark.parametrize("shared", [False, True], ids=["two shapes", "one shape"])
def test_two_threads_load_one_kernel(monkeypatch, shared):
    """The second starts while the first is loading the binary, which waits a while for it to get through."""
    utils, loading, through = triton.runtime.driver.active.utils, threading.Event(), threading.Event()
    load, loads = utils.load_binary, []

    def slow_load(*arguments):
        loads.append(arguments)
        if not loading.is_set():
            loading.set()
            through.wait(1)
        return load(*arguments)

    monkeypatch.setattr(utils, "load_binary", slow_load)
    first = new_launch(config=1 + shared)  # a kernel that no other test has loaded
    second = first if shared else new_launch(first.config)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(writes_rightly, first)
        assert loading.wait(60) and writes_rightly(second)
        through.set()
        assert result.result()
    assert len(loads) == 1 and writes_rightly(first) and writes_rightly(second)


IN_A_SLIM_CONTAINER = """
import torch, attnmask
from triton.backends.nvidia.driver import CudaDriver
from attnmask.core import gpu
from tests.simulator.driver import SimulatedDriver

CudaDriver.is_active = staticmethod(lambda: True)
q, ids = torch.randn(1, 1, 9, 8), torch.arange(9)[None] // 4
want = torch.nn.functional.scaled_dot_product_attention(q, q, q, ids == ids.T)
with gpu.using(SimulatedDriver(gpu.H100)):
    for backend in "torch", None, None:
        torch.testing.assert_close(attnmask.attention(q, q, q, segment_ids=ids, backend=backend), want)
    print(attnmask.explain(q, q, q)["forward"])
"""


@pytest.mark.parametrize("default", ["", "torch"])
def test_with_no_c_compiler_calls_work_and_say_once_why_they_are_slow(tmp_path, request, default):
    environment = {name: value for name, value in os.environ.items() if name != "CC"} | {
        "PATH": str(tmp_path),
        "TRITON_CACHE_DIR": str(tmp_path),
        "TRITON_LIBCUDA_PATH": str(libcuda().parent),
        "ATTNMASK_BACKEND": default,
    }
    command = [sys.executable, "-W", "always::UserWarning", "-c", IN_A_SLIM_CONTAINER]
    child = subprocess.run(command, env=environment, cwd=request.config.rootpath, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert "backend='torch'" in child.stdout
    assert child.stderr.count("many times slower") == child.stderr.count("install a C compiler") == (not default)
