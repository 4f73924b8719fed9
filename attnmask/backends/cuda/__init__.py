"""The Hopper backend: the host's side of the kernels in csrc/. docs/cuda.md explains how they work."""

from attnmask.backends.cuda.passes import backward, forward
from attnmask.backends.cuda.support import refusal, unavailable

__all__ = ["backward", "forward", "refusal", "unavailable"]
