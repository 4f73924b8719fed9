"""Triton kernels: the planner and both passes, for Ampere and later and for Triton's interpreter."""

import torch

from attnmask.core import gpu
from attnmask.core.call import Call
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
    return None


def refusal(call: Call, backward: bool) -> str | None:
    if call.q.dtype == torch.float64:
        return "only the torch backend takes fp64"
    if INTERPRETED and call.q.dtype == torch.bfloat16:
        return "Triton's interpreter gets bf16 products wrong; use fp16 or fp32"
    return None
