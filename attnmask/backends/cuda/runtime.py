"""The compiled module and the stream: all that the backend touches beyond tensors."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor

from attnmask.core import gpu

_EXTENSION = "attnmask.backends.cuda._hopper"


@functools.cache
def extension() -> ModuleType:
    return gpu.driver.load_extension(_EXTENSION)


gpu.on_change.append(extension.cache_clear)


def unavailable(device: torch.device) -> str | None:
    if not gpu.driver.has_extension(_EXTENSION):
        return "its kernels were not compiled; install attnmask again with nvcc on PATH"
    if (found := gpu.driver.find(device)) is None:
        return f"it needs an NVIDIA GPU, and the tensors are on {device}"
    if found.capability != 90:
        return f"it needs a Hopper GPU (sm_90), and {device} is sm_{found.capability}; use backend='triton'"
    try:
        with gpu.driver.selecting(device):
            extension().check_device(gpu.driver.current_index() or 0)
    except (ImportError, RuntimeError) as error:
        return f"its compiled module does not work here ({error}); build it with an nvcc that the driver supports"
    return None


@contextmanager
def current_stream(device: torch.device) -> Iterator[int]:
    """The device's current stream. The extension selects the device, and leaving restores the caller's."""
    with gpu.driver.selecting(device):
        yield gpu.driver.stream(device)


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
