"""Which weights dropout keeps: a hash of the seed and the pair, so that no pass has to store a mask.

The Triton kernels compute the same function, so that a seed drops the same pairs on every backend.
"""

import torch
from torch import Tensor

# Odd multipliers, as int32, of an xorshift-multiply hash with low bias (Wellons' "lowbias32" constants).
MIX_A, MIX_B = 0x7FEB352D, 0x846CA68B - 2**32
# The hash's top bits are compared with the threshold.
DRAW_BITS = 24


def keep_threshold(dropout_p: float) -> int:
    return round(dropout_p * 2**DRAW_BITS)


def keep_scale(dropout_p: float) -> float:
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def _shift(x: Tensor, bits: int) -> Tensor:
    """A logical shift of an int32."""
    return x >> bits & (1 << 32 - bits) - 1


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 16)) * MIX_A
    x = (x ^ _shift(x, 15)) * MIX_B
    return x ^ _shift(x, 16)


def kept(seed: Tensor, row: Tensor, key: Tensor, dropout_p: float) -> Tensor:
    """`row` is `(b * Hq + h) * Lq + i`; it broadcasts against the index of the `key`."""
    low, high = seed.to(torch.int32), (seed >> 32).to(torch.int32)
    x = (_mix(_mix(row.int() ^ low) + high) ^ _mix(_mix(key.int() ^ high) - low)) * MIX_A
    return _shift((x ^ _shift(x, 15)) * MIX_B, 32 - DRAW_BITS) >= keep_threshold(dropout_p)
