"""Triton kernels: the planner and both passes, for Ampere and later and for Triton's interpreter."""

import shutil
import sys

import torch
import triton

from attnmask.core import gpu
from attnmask.core.call import Call
from attnmask.core.limits import MAX_HEAD_SIZE
from attnmask.triton_kernels.backward_pass import backward
from attnmask.triton_kernels.forward_pass import forward
from attnmask.triton_kernels.launch import INTERPRETED

__all__ = ["backward", "forward", "refusal", "unavailable"]


def unavailable(device: torch.device) -> str | None:
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return None
    if (found := gpu.driver.find(device)) is None:
        return "it needs an NVIDIA GPU; to check it on a CPU, set TRITON_INTERPRET=1 before Python starts"
    if found.capability < 80:
        return f"it needs Ampere (sm_80) or later, and this GPU is sm_{found.capability}"
    return _launcher_failure()


def _launcher_failure() -> str | None:
    """Triton compiles its launcher on first use, from C and against Python's headers."""
    try:
        driver = triton.runtime.driver.active
    except Exception as error:  # which one depends on what is missing, and on the version
        return f"Triton could not build its launcher ({str(error).strip()}); install a C compiler and Python's headers"
    # Where each kernel gets a launcher of its own, as in Triton 3.6, a cache that has served so far is not enough.
    if hasattr(sys.modules[type(driver).__module__], "make_launcher"):
        build = triton.knobs.build
        if not (build.impl or any(map(shutil.which, [build.cc] if build.cc else ["gcc", "clang"]))):
            return "Triton builds a launcher for each kernel, and finds no compiler; install a C compiler"
    return None


def refusal(call: Call, backward: bool) -> str | None:
    if call.q.dtype == torch.float64:
        return "only the torch backend takes fp64"
    if call.q.shape[3] > MAX_HEAD_SIZE or call.v.shape[3] > MAX_HEAD_SIZE:
        return f"only the torch backend takes heads over {MAX_HEAD_SIZE}"
    if INTERPRETED and call.q.dtype == torch.bfloat16:
        return "Triton's interpreter gets bf16 products wrong; use fp16 or fp32"
    return None
