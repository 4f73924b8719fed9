"""Attention in PyTorch operations over the tiles that the plan keeps: for CPUs, Apple GPUs and fp64."""

import torch

from attnmask.backends.torch import fused, passes
from attnmask.core.call import Call, Gradients, Needs, Outputs, Saved


def refusal(call: Call, backward: bool) -> None:
    """This backend serves every call."""


def forward(call: Call) -> Outputs:
    with torch._C._DisableAutocast():
        return fused.forward(call) or passes.forward(call)


def backward(call: Call, saved: Saved, needs: Needs) -> Gradients:
    with torch._C._DisableAutocast():
        qkv = fused.backward(call, saved)
        return passes.backward(call, saved, needs) if qkv is None else Gradients(None, *qkv)
