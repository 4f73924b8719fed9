"""Turns Triton and attnmask to the simulator. Their compilers and launch paths stay the real ones."""

import contextlib
import ctypes
import functools
import importlib.util
import json
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from attnmask.core import gpu
from attnmask.core.gpu import GPU
from tests.simulator import build

GPUS = {
    "a100": GPU(80, 163 * 1024, 108, 40 * 2**20),
    "l40s": GPU(89, 99 * 1024, 142, 96 * 2**20),
    "h100": gpu.H100,
    "b200": GPU(100, 227 * 1024, 148, 126 * 2**20),
    "rtx5090": GPU(120, 99 * 1024, 170, 96 * 2**20),
}


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(build.libcuda()))
    loaded.simulator_take_launches.restype = ctypes.c_char_p
    loaded.simulator_register.argtypes = ctypes.c_uint64, ctypes.c_uint64
    return loaded


@functools.cache
def _load_extension(name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, build.hopper_extension())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class SimulatedDriver(gpu.Driver):
    """The CPU is the GPU."""

    def __init__(self, simulated: GPU) -> None:
        self.simulated = simulated

    def find(self, device: torch.device) -> GPU | None:
        return self.simulated if device.type == "cpu" else None

    def current_index(self) -> None:
        return None  # as a CPU tensor's

    def selecting(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def stream(self, device: torch.device) -> int:
        return 0

    def has_extension(self, name: str) -> bool:
        return True

    def load_extension(self, name: str) -> ModuleType:
        return _load_extension(name)


@functools.cache
def _triton_driver() -> Any:
    """Changes Triton for the rest of the process: its kernels then hold PTX in place of machine code."""
    import triton
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.backends.nvidia.driver import CudaDriver
    from triton.compiler.compiler import CompiledKernel

    if triton.knobs.runtime.interpret:
        raise RuntimeError(
            "The simulator runs compiled kernels, and Triton's interpreter is on. Unset TRITON_INTERPRET."
        )
    warnings.filterwarnings("ignore", "CUDA initialization")  # torch tries our driver, and rightly finds no GPU
    triton.knobs.nvidia.libcuda_path = library()._name.rpartition("/")[0]
    triton.knobs.cache.dir = str(build.CACHE / "triton")  # where no real GPU's process will look
    CUDABackend.assemble = CUDABackend.make_cubin  # kept for the reports of assembler.py
    CUDABackend.make_cubin = lambda self, ptx, *_: ptx.encode() + b"\0"
    CompiledKernel.__del__ = lambda self: None

    driver = CudaDriver()
    # Triton keeps its kernels by device, so each capability is a device of its own.
    driver.get_current_device = lambda: gpu.gpu_of(torch.device("cpu")).capability
    driver.get_device_capability = lambda device: divmod(device, 10)
    driver.get_current_stream = lambda device: 0
    triton.runtime.driver.set_active(driver)
    return driver


def _data_ptr(x: torch.Tensor) -> int:
    """Every address that reaches a kernel comes through here, which gives the bounds to check."""
    start = torch._C.TensorBase.data_ptr(x)
    if x.numel():
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        library().simulator_register(start, (last + 1) * x.element_size())
    return start


@contextlib.contextmanager
def simulating(simulated: GPU, seed: int = 0) -> Iterator[None]:
    """Within it, attnmask takes CPU tensors to be on that GPU. The seed orders its blocks and warps."""
    library().simulator_configure(simulated.shared_bytes, seed)
    _triton_driver()
    launches()
    with gpu.using(SimulatedDriver(simulated)), mock.patch.object(torch.Tensor, "data_ptr", _data_ptr):
        yield


def launches() -> list[dict[str, Any]]:
    """What each launch since the last call did: `record` in src/driver.cpp lists the counts."""
    return [json.loads(line) for line in library().simulator_take_launches().splitlines()]
