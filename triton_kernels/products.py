"""Matrix products on the tensor cores, which take 16-bit operands in either orientation.

Each part of an operand is a tuple of *pieces* that add up to it. A 16-bit operand is its one piece. fp32 is three bf16
pieces, which takes six products; a load splits it, unless copy_kernels.py has done so ahead. For wide heads that
kernel makes *scaled* operands, which take three: two fp16 pieces, and a power of two for each row that centres it in
fp16's range.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnmask.triton_kernels import operands
from attnmask.triton_kernels.integers import opaque
from attnmask.triton_kernels.launch import Strides
from attnmask.triton_kernels.operands import SLICE, Rows


class Operand(NamedTuple):
    """A tile and where it lies, for `SLICED` products read it again. Like `Strides`, pass it on but never assign it."""

    parts: Any
    base: Any
    strides: Strides
    rows: Rows


@triton.constexpr_function
def piece_pitch(dim: int) -> int:
    """Pieces lie side by side in a row, each padded with zeros to whole vectors. A row's scale follows them."""
    return (dim + 7) // 8 * 8


@triton.constexpr_function
def _is_scaled(dtype: tl.dtype, fp32: bool) -> bool:
    return fp32 and dtype == tl.float16


@triton.jit
def _own_column(C: tl.constexpr) -> tl.tensor:
    """Where the program's slice of its result starts. Each slice computes the scores anew."""
    return tl.program_id(0) % C.SLICES * SLICE


@triton.jit
def store(base: tl.tensor, strides: Strides, rows: Rows, total: tl.tuple, DIM: tl.constexpr, C: tl.constexpr) -> None:
    """What `add_weighted` has summed."""
    if C.SLICED:
        for part in tl.static_range(len(total)):
            first = _own_column(C) + operands.part_start(DIM, True, part)
            place, inside = operands.address(base, strides, rows, rows.exists, first, total[part].shape[1], DIM)
            tl.store(place, total[part], inside)
    else:
        operands.store(base, strides, rows, total, DIM)


@triton.jit
def split(x: tl.tensor, PIECES: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    pieces = ()
    for _ in tl.static_range(PIECES):
        pieces += (x.to(DTYPE),)
        x -= pieces[-1].to(tl.float32)
    return pieces


@triton.jit
def split_scaled(x: tl.tensor) -> tl.tuple:
    """The fp16 pieces, and each row's scale, which brings the row's largest value to between 2 ** 14 and twice that."""
    exponent = tl.maximum((tl.max(tl.abs(x), 1).to(tl.int32, bitcast=True) >> 23 & 255) - 14, 1)
    scale, inverse = (exponent << 23).to(tl.float32, bitcast=True), (254 - exponent << 23).to(tl.float32, bitcast=True)
    return split(x * inverse[:, None], 2, tl.float16), scale


@triton.jit
def row_scales(base: tl.tensor, strides: Strides, rows: Rows, DIM: tl.constexpr) -> tl.tensor:
    stored = tl.load(operands.row_addresses(base + 2 * piece_pitch(DIM), strides, rows), rows.live, 0.0)
    return stored.to(tl.bfloat16, bitcast=True).to(tl.float32)


@triton.jit
def joined(pieces: tl.tuple) -> tl.tensor:
    total = pieces[-1].to(tl.float32)
    for piece in tl.static_range(2, len(pieces) + 1):
        total += pieces[-piece].to(tl.float32)
    return total


@triton.jit
def load_pieces(
    base: tl.tensor,
    strides: Strides,
    rows: Rows,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    if C.PIECES > 1 and base.dtype.element_ty != tl.float32:
        place, inside = operands.address(base, strides, rows, rows.live, first, WIDTH, piece_pitch(DIM))
        pieces = ()
        for piece in tl.static_range(2 if _is_scaled(base.dtype.element_ty, C.FP32) else C.PIECES):
            pieces += (tl.load(place + piece * piece_pitch(DIM), inside, 0),)
    else:
        place, inside = operands.address(base, strides, rows, rows.live, first, WIDTH, DIM)
        whole = tl.load(place, inside, 0)
        pieces = split(whole, C.PIECES, tl.bfloat16) if C.PIECES > 1 else (whole,)
    return pieces


@triton.jit
def load(base: tl.tensor, strides: Strides, rows: Rows, DIM: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """No parts where products are `SLICED`."""
    parts = ()
    for part in tl.static_range(0 if C.SLICED else operands.part_count(DIM, False)):
        first = operands.part_start(DIM, False, part)
        parts += (load_pieces(base, strides, rows, first, operands.part_width(DIM, False, part), DIM, C),)
    return parts


@triton.jit
def _transposed(pieces: tl.tuple) -> tl.tuple:
    result = ()
    for piece in tl.static_range(len(pieces)):
        result += (tl.trans(pieces[piece]),)
    return result


@triton.jit
def _add_corrections(a: tl.tuple, b: tl.tuple, total: tl.tensor) -> tl.tensor:
    """The products of pieces that matter beside `a[0] @ b[0]`, smallest first."""
    for order in tl.static_range(len(a) - 1, 0, -1):
        for piece in tl.static_range(order + 1):
            total = tl.dot(a[piece], b[order - piece], total)
    return total


@triton.jit
def _add_product(total: tl.tensor, a: tl.tuple, b: tl.tuple, factor: tl.tensor = 1.0) -> tl.tensor:
    """`total + a @ b`. Tensor cores round sums toward zero, so fp32's products are not summed onto a large total."""
    if len(a) == 1:
        total = tl.dot(a[0], b[0], total, input_precision="ieee")
    else:
        total += tl.dot(a[0], b[0], _add_corrections(a, b, tl.zeros_like(total))) * factor
    return total


@triton.jit
def pair_products(a: Operand, b: Operand, DIM: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """`a @ b.T`."""
    total = tl.zeros([a.rows.offset.shape[0], b.rows.offset.shape[0]], tl.float32)
    if C.SLICED:
        SCALED: tl.constexpr = _is_scaled(a.base.dtype.element_ty, C.FP32)
        WIDTH: tl.constexpr = 64 if SCALED else 32
        corrections = total
        for first in range(0, opaque(tl.full([], DIM, tl.int32)), WIDTH):  # unrolled, it would spill
            left = load_pieces(a.base, a.strides, a.rows, first, WIDTH, DIM, C)
            right = _transposed(load_pieces(b.base, b.strides, b.rows, first, WIDTH, DIM, C))
            corrections = _add_corrections(left, right, corrections)
            total = tl.dot(left[0], right[0], total, input_precision="ieee")
        total += corrections
        if SCALED:
            total *= row_scales(a.base, a.strides, a.rows, DIM)[:, None]
            total *= row_scales(b.base, b.strides, b.rows, DIM)[None, :]
    else:
        for part in tl.static_range(len(a.parts)):
            total = _add_product(total, a.parts[part], _transposed(b.parts[part]))
    return total


@triton.jit
def row_dots(values: Operand, pieces: Operand, DIM: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Of each row of a plain fp32 tile with the same row of an operand."""
    total = tl.zeros(values.rows.offset.shape, tl.float32)
    if C.SLICED:
        for first in range(0, DIM, 32):
            place, inside = operands.address(values.base, values.strides, values.rows, values.rows.live, first, 32, DIM)
            other = load_pieces(pieces.base, pieces.strides, pieces.rows, first, 32, DIM, C)
            total += tl.sum(tl.load(place, inside, 0.0) * joined(other), 1)
        if _is_scaled(pieces.base.dtype.element_ty, C.FP32):
            total *= row_scales(pieces.base, pieces.strides, pieces.rows, DIM)
    else:
        for part in tl.static_range(len(values.parts)):
            total += tl.sum(values.parts[part] * joined(pieces.parts[part]), 1)
    return total


@triton.jit
def _cut(weights: tl.tensor, PIECES: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """As `split`, but cheaper. Its pieces all have one sign, which biases no product while the other side's do not."""
    pieces = ()
    for _ in tl.static_range(PIECES - 1):
        upper = (weights.to(tl.int32, bitcast=True) & -(2**16)).to(tl.float32, bitcast=True)
        pieces += (upper.to(DTYPE),)
        weights -= upper
    return pieces + (weights.to(DTYPE),)  # noqa: RUF005


@triton.jit
def add_weighted(
    total: tl.tuple, weights: tl.tensor, b: Operand, DIM: tl.constexpr, C: tl.constexpr, TRANSPOSE: tl.constexpr = False
) -> tl.tuple:
    """`total + weights @ b`, or with `weights.T`."""
    if _is_scaled(b.base.dtype.element_ty, C.FP32):
        left, scale = split_scaled(weights * row_scales(b.base, b.strides, b.rows, DIM)[None, :])
        factor = scale[:, None]
    else:
        left, factor = _cut(weights, C.PIECES, tl.bfloat16 if C.PIECES > 1 else b.base.dtype.element_ty), 1.0
    if TRANSPOSE:
        left = _transposed(left)
    result = ()
    for part in tl.static_range(len(total)):
        if C.SLICED:
            first = _own_column(C) + operands.part_start(DIM, True, part)
            right = load_pieces(b.base, b.strides, b.rows, first, total[part].shape[1], DIM, C)
        else:
            right = b.parts[part]
        result += (_add_product(total[part], left, right, factor),)
    return result
