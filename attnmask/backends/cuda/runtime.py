"""The compiled module and the card: all that the backend touches beyond tensors."""

import functools
import importlib
import importlib.machinery
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

_EXTENSION = "attnmask.backends.cuda._hopper"


class Card(NamedTuple):
    multiprocessors: int
    l2_bytes: int


def is_built() -> bool:
    # Only this folder counts: an editable install's finder would offer another checkout's module.
    return importlib.machinery.PathFinder.find_spec(_EXTENSION, [str(Path(__file__).parent)]) is not None


@functools.cache
def extension() -> ModuleType:
    return importlib.import_module(_EXTENSION)


@functools.cache
def card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.L2_cache_size)


@contextmanager
def current_stream(device: torch.device) -> Iterator[int]:
    """The device's current stream. The extension selects the device, and leaving restores the caller's."""
    with torch.cuda.device(device):
        yield torch.cuda.current_stream(device).cuda_stream


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
