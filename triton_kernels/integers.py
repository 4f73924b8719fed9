"""Integer routines, which the interpreter runs too."""

import triton
import triton.language as tl

from attnmask.triton_kernels.constants import INTERPRETED, MIX_A, MIX_B


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """A 32-bit value, with its origin hidden from the compiler."""
    return x if INTERPRETED else tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 1)


@triton.jit
def shift_right(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A logical shift of an int32."""
    return (x.to(tl.uint32, bitcast=True) >> BITS).to(tl.int32, bitcast=True)


@triton.jit
def highest_set(x: tl.tensor) -> tl.tensor:
    """The index of a non-zero int32's highest set bit, read off a float's exponent."""
    thinned = x & ~shift_right(x, 1)  # with no two neighbours set, rounding cannot carry into the exponent
    return (thinned.to(tl.uint32, bitcast=True).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def lowest_set(x: tl.tensor) -> tl.tensor:
    return highest_set(x & -x)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    """Scrambles an int32, as `attnmask.core.dropout` does."""
    x = (x ^ shift_right(x, 16)) * MIX_A
    x = (x ^ shift_right(x, 15)) * MIX_B
    return x ^ shift_right(x, 16)


@triton.jit
def count_up_to(ordered: tl.tensor, length: tl.tensor, values: tl.tensor) -> tl.tensor:
    """How many of the `length` rising entries are at most each value."""
    count = tl.zeros(values.shape, tl.int32)
    stride = 1 << highest_set(length)
    while stride > 0:
        inside = count + stride <= length
        count += tl.where(inside & (tl.load(ordered + count + stride - 1, inside, 0) <= values), stride, 0)
        stride >>= 1
    return count


@triton.jit
def clip(x: tl.tensor, lo: tl.tensor, hi: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, lo), hi)
