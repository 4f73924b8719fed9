"""The Hopper backend: the host's side of the kernels in csrc/. docs/cuda.md explains how they work."""

from attnmask.backends.cuda.passes import backward, forward
from attnmask.backends.cuda.runtime import unavailable
from attnmask.backends.cuda.support import refusal

__all__ = ["backward", "forward", "refusal", "unavailable"]
