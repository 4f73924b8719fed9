"""Kernels that only pass over memory: they bring operands into the form that loads fastest, and sum partial results."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnmask.triton_kernels import operands, products
from attnmask.triton_kernels.launch import Strides
from attnmask.triton_kernels.operands import Rows

PAD_ROWS, PAD_COLUMNS = tl.constexpr(8), tl.constexpr(256)


class Pair(NamedTuple):
    """One or two tensors with the same rows, such as k and v, and where each goes."""

    first: Any
    first_to: Any
    second: Any = None
    second_to: Any = None


class PairLayout(NamedTuple):
    batch: int
    heads: int
    length: int
    first: Strides
    first_to: Strides
    second: Strides | None = None
    second_to: Strides | None = None
    splits: int = 1  # the partial sums are fp32 [splits * batch, heads * groups, length, dim]
    groups: int = 1
    columns: int = 1  # of a bias
    end: None = None  # as in `Layout`


class PairConfig(NamedTuple):
    ROWS: int
    PIECES: int
    FIRST_DIM: int
    SECOND_DIM: int = 0


@triton.jit
def _rows(block: tl.tensor, layout: PairLayout, ROWS: tl.constexpr) -> Rows:
    """Tokens of one head, so that a program divides only scalars."""
    blocks = tl.cdiv(layout.length, ROWS)
    sequence, first, offset = (block // blocks).to(tl.int64), block % blocks * ROWS, tl.arange(0, ROWS)
    exists = offset < layout.length - first
    return Rows(sequence // layout.heads, sequence % layout.heads, offset * 0, first, offset, exists, exists)


@triton.jit
def _split(
    source: tl.tensor,
    strides: Strides,
    to: tl.tensor,
    to_strides: Strides,
    rows: Rows,
    DIM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = triton.next_power_of_2(products.piece_pitch(DIM))
    place, inside = operands.address(source, strides, rows, rows.exists, 0, WIDTH, DIM)
    whole = tl.load(place, inside, 0.0)
    if to.dtype.element_ty == tl.float16:
        pieces, scale = products.split_scaled(whole)
        place = operands.row_addresses(to + 2 * products.piece_pitch(DIM), to_strides, rows)
        tl.store(place, scale.to(tl.bfloat16).to(tl.float16, bitcast=True), rows.exists)
    else:
        pieces = products.split(whole, C.PIECES, tl.bfloat16)
    place, inside = operands.address(to, to_strides, rows, rows.exists, 0, WIDTH, products.piece_pitch(DIM))
    for piece in tl.static_range(len(pieces)):
        tl.store(place + piece * products.piece_pitch(DIM), pieces[piece], inside)


@triton.jit
def attnmask_split_fp32(at: Pair, layout: PairLayout, C: tl.constexpr) -> None:
    rows = _rows(tl.program_id(0), layout, C.ROWS)
    _split(at.first, layout.first, at.first_to, layout.first_to, rows, C.FIRST_DIM, C)
    if at.second is not None:
        _split(at.second, layout.second, at.second_to, layout.second_to, rows, C.SECOND_DIM, C)


@triton.jit
def attnmask_pad_bias(at: Pair, layout: PairLayout, C: tl.constexpr) -> None:
    """Copies a bias into rows of whole vectors."""
    across = tl.cdiv(layout.columns, PAD_COLUMNS)
    rows = _rows(tl.program_id(0) // across, layout, PAD_ROWS)
    column = tl.program_id(0) % across * PAD_COLUMNS + tl.arange(0, PAD_COLUMNS)[None, :]
    place = operands.row_addresses(at.first, layout.first, rows)[:, None]
    place += operands.offsets(column, layout.first.column, layout.first)
    bias = tl.load(place, rows.exists[:, None] & (column < layout.columns), 0)
    inside = rows.exists[:, None] & (column < tl.cdiv(layout.columns, layout.first_to.unit) * layout.first_to.unit)
    tl.store(operands.row_addresses(at.first_to, layout.first_to, rows)[:, None] + column, bias, inside)


@triton.jit
def _sum(parts: tl.tensor, strides: Strides, layout: PairLayout, rows: Rows, DIM: tl.constexpr) -> tl.tuple:
    total = operands.zeros(rows.offset.shape[0], DIM, False)
    for index in tl.range(layout.splits * layout.groups, loop_unroll_factor=4):
        batch, head = (
            rows.batch + index // layout.groups * layout.batch,
            rows.head * layout.groups + index % layout.groups,
        )
        total = operands.added(total, operands.load(parts, strides, operands.moved(rows, batch, head), DIM))
    return total


@triton.jit
def attnmask_bwd_reduce(at: Pair, layout: PairLayout, C: tl.constexpr) -> None:
    """Sums gradients' parts in a fixed order, into their own dtype and layout."""
    rows = _rows(tl.program_id(0), layout, C.ROWS)
    total = _sum(at.first, layout.first, layout, rows, C.FIRST_DIM)
    operands.store(at.first_to, layout.first_to, rows, total, C.FIRST_DIM)
    if at.second is not None:
        total = _sum(at.second, layout.second, layout, rows, C.SECOND_DIM)
        operands.store(at.second_to, layout.second_to, rows, total, C.SECOND_DIM)
