"""Attention in PyTorch operations over the tiles that the plan keeps: for CPUs, Apple GPUs and fp64."""

from attnmask.call import Call
from attnmask.torch_backend.passes import backward, forward

__all__ = ["backward", "forward", "refusal"]


def refusal(call: Call, backward: bool) -> None:
    """This backend serves every call."""
