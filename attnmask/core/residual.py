"""The eight bits of the output that rounding to 16 bits drops, kept for the backward pass.

Each score's gradient subtracts `out . grad_out`. With a rounded `out`, that error is the same for all of a query's
keys, so dq gets it times their mean: where keys and values are off-centre, many times plain PyTorch's error.
"""

import torch
from torch import Tensor

# A residual is the difference of the two fp32 bit patterns, less this many low bits.
SHIFTS = {torch.bfloat16: 8, torch.float16: 5}


def residual_of(exact: Tensor, rounded: Tensor) -> Tensor:
    difference = exact.view(torch.int32) - rounded.float().view(torch.int32)
    return (difference >> SHIFTS[rounded.dtype]).clamp_(-128, 127).to(torch.int8)


def restored(rounded: Tensor, residual: Tensor | None) -> Tensor:
    if residual is None:
        return rounded
    return (rounded.float().view(torch.int32) + (residual.int() << SHIFTS[rounded.dtype])).view(torch.float32)
