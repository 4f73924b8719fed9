"""Attention over several devices. `attention` splits the sequence; DTensors go to `attnmask.attention` itself."""

from attnmask.distributed.context_parallel import attention

__all__ = ["attention"]
