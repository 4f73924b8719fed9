"""Which GPU a tensor is on. Backends learn about the machine only here, so that a simulator can stand in for it."""

import contextlib
import importlib
import importlib.machinery
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch


class GPU(NamedTuple):
    capability: int  # 90 for sm_90
    shared_bytes: int  # the most that a block may have
    sms: int
    l2_bytes: int


H100 = GPU(90, 227 * 1024, 132, 50 * 2**20)


class Driver:
    """The real machine."""

    def __init__(self) -> None:
        self._gpus: dict[torch.device, GPU] = {}

    def find(self, device: torch.device) -> GPU | None:
        """None unless the device is an NVIDIA GPU."""
        if device not in self._gpus and device.type == "cuda" and torch.version.hip is None:
            found = torch.cuda.get_device_properties(device)
            self._gpus[device] = GPU(
                capability=10 * found.major + found.minor,
                shared_bytes=found.shared_memory_per_block_optin,
                sms=found.multi_processor_count,
                l2_bytes=found.L2_cache_size,
            )
        return self._gpus.get(device)

    def current_index(self) -> int | None:
        return torch.cuda.current_device()

    def selecting(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(device)

    def stream(self, device: torch.device) -> int:
        return torch.cuda.current_stream(device).cuda_stream

    def is_capturing(self, device: torch.device) -> bool:
        """Whether a CUDA graph is being recorded, so that the host may not wait for the device. On ROCm too."""
        if device.type != "cuda":
            return False
        with self.selecting(device):
            return torch.cuda.is_current_stream_capturing()

    def has_extension(self, name: str) -> bool:
        # Only the package's own folder counts: an editable install's finder would offer another checkout's module.
        folders = importlib.import_module(name.rpartition(".")[0]).__path__
        return importlib.machinery.PathFinder.find_spec(name, folders) is not None

    def load_extension(self, name: str) -> ModuleType:
        return importlib.import_module(name)


driver = Driver()
# What empties each cache that holds something learned from the driver.
on_change: list[Callable[[], None]] = []


def gpu_of(device: torch.device) -> GPU:
    """The GPU to schedule for. Triton's interpreter has none, and takes an H100's paths."""
    return driver.find(device) or H100


@contextlib.contextmanager
def using(other: Driver) -> Iterator[None]:
    """Puts another driver in the real one's place."""

    def switch(to: Driver) -> None:
        global driver
        driver = to
        for forget in on_change:
            forget()

    before = driver
    switch(other)
    try:
        yield
    finally:
        switch(before)
