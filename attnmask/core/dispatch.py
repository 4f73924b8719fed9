"""Chooses a backend for each pass."""

import functools
import importlib
import importlib.util
import warnings
from types import ModuleType
from typing import NamedTuple

import torch

from attnmask.core import gpu
from attnmask.core.call import Call
from attnmask.core.default_backend import BACKENDS, default_backend

__all__ = ["BACKENDS", "Choice", "Refusal", "backend_for", "choose", "planner", "unavailable"]

_MODULES = {"cuda": "attnmask.backends.cuda", "triton": "attnmask.triton_kernels", "torch": "attnmask.backends.torch"}

# (backward, head size) for which the CUDA kernels have passed their tests on a GPU and beaten Triton there.
CUDA_WINS: frozenset[tuple[bool, int]] = frozenset()


class Refusal(RuntimeError):
    """The backend that was asked for by name cannot serve the call."""


class Choice(NamedTuple):
    backend: str
    reason: str


@functools.cache
def _module(backend: str, part: str = "") -> ModuleType:
    """Imported on first use: Triton alone takes longer to import than all of attnmask."""
    return importlib.import_module(_MODULES[backend] + part)


@functools.cache
def unavailable(backend: str, device: torch.device) -> str | None:
    """Why the backend cannot run on the device, with the remedy; None if it can."""
    if backend == "torch":
        return None
    if backend == "triton" and importlib.util.find_spec("triton") is None:
        return "Triton is not installed; on Linux, run `pip install 'attnmask[triton]'`"
    return _module(backend).unavailable(device)


@functools.cache
def _say_why_it_is_slow(device: torch.device) -> None:
    if gpu.driver.find(device) is not None and (reason := unavailable("triton", device)):
        warnings.warn(
            f"attnmask runs in PyTorch operations on {device}, which is many times slower than its Triton backend: "
            f"{reason}. To accept that silently, call attnmask.use_backend('torch') or set ATTNMASK_BACKEND=torch.",
            stacklevel=1,
        )


gpu.on_change += unavailable.cache_clear, _say_why_it_is_slow.cache_clear


def _refusal(backend: str, call: Call, backward: bool) -> str | None:
    return unavailable(backend, call.q.device) or _module(backend).refusal(call, backward)


def choose(call: Call, backward: bool) -> Choice:
    if (named := call.backend or default_backend()) is not None:
        if (reason := _refusal(named, call, backward)) is not None:
            which = "backward" if backward else "forward"
            origin = " It is the default, from use_backend or ATTNMASK_BACKEND." if named == default_backend() else ""
            raise Refusal(f"backend={named!r} cannot serve this {which} pass: {reason}.{origin}")
        return Choice(named, "it was asked for")
    if gpu.driver.find(call.q.device) is None:
        return Choice("torch", "the tensors are not on an NVIDIA GPU")
    reason = "it is not yet verified and measured on a GPU for this pass and head size"
    if (backward, call.q.shape[3]) in CUDA_WINS and (reason := _refusal("cuda", call, backward)) is None:
        return Choice("cuda", "it measured fastest for this pass and head size")
    if (triton_reason := _refusal("triton", call, backward)) is None:
        return Choice("triton", f"not cuda, as {reason}")
    return Choice("torch", f"not triton, as {triton_reason}")


def planner(device: torch.device) -> ModuleType:
    """Every backend reads either planner's plans, so a mask may be planned on the CPU whatever the default."""
    named = default_backend()
    wanted = named == "triton" or (named != "torch" and gpu.driver.find(device) is not None)
    return _module("triton" if wanted and unavailable("triton", device) is None else "torch", ".planner")


def backend_for(call: Call, backward: bool) -> ModuleType:
    backend = choose(call, backward).backend
    if backend == "torch" and not (call.backend or default_backend()):
        _say_why_it_is_slow(call.q.device)
    return _module(backend if call.q.numel() and call.k.numel() else "torch")  # no kernel is launched on an empty grid
