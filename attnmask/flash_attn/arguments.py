"""Checks of arguments in FlashAttention's layouts, so that an error speaks of the shapes that the caller passed."""

import torch
from torch import Tensor

from attnmask.core.errors import require_tensor


def require_axes(axes: tuple[str, ...], **tensors: Tensor) -> None:
    for name, x in tensors.items():
        require_tensor(name, x)
        if x.dim() != len(axes):
            raise ValueError(f"{name} must be [{', '.join(axes)}], got shape {list(x.shape)}.")


def unpack(name: str, stacked: Tensor, leading_axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """The tensors that `name` spells."""
    require_tensor(name, stacked)
    if stacked.dim() != len(leading_axes) + 3 or stacked.shape[-3] != len(name):
        axes = ", ".join(leading_axes)
        raise ValueError(f"{name} must be [{axes}, {len(name)}, heads, head size], got shape {list(stacked.shape)}.")
    return stacked.unbind(-3)


def require_integers(name: str, values: Tensor, device: torch.device) -> None:
    require_tensor(name, values)
    if values.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {values.dtype}.")
    if values.device != device:
        raise ValueError(f"{name} is on {values.device} but q is on {device}. Move it with .to().")


def per_sequence(name: str, values: int | Tensor, batch: int, device: torch.device) -> Tensor:
    """int64 `[batch]`."""
    if isinstance(values, (int, torch.SymInt)):
        return torch.full((batch,), values, device=device)
    require_integers(name, values, device)
    if values.shape != (batch,):
        raise ValueError(f"{name} must be [{batch}], one number for each sequence, got shape {list(values.shape)}.")
    return values.long()
