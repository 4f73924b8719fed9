"""Checks of a call's shapes and values."""

import torch
from torch import Tensor

from attnmask.core.errors import require


def refuse(found: Tensor, message: str) -> None:
    """Like `require`, but waits for the device if it may, since an assertion there would end the process."""
    waits = found.is_cuda and not torch.compiler.is_compiling() and not torch.cuda.is_current_stream_capturing()
    require(~(found.any().cpu() if waits else found), message)


def require_shape(name: str, shape: torch.Size, wanted: tuple[int, ...]) -> None:
    if tuple(shape) != tuple(wanted):
        raise ValueError(f"{name} covers {list(shape)} tokens but there are {list(wanted)}, as [batch, length].")


def coverage_message(covered: int, cached: int, new: int) -> str:
    return (
        f"attention_mask covers {covered} tokens but there are {cached + new}: {cached} cached and {new} new. "
        "It must cover cached tokens too, and every token that an image was expanded to."
    )
