"""Loads, stores and products of tiles of q, k, v and their gradients.

A tile is a tuple of parts along the head axis, each a power of two wide, so that a head of 72 runs as 64 + 16, not 128.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnmask.triton_kernels.launch import Strides

SLICE = tl.constexpr(32)


class Rows(NamedTuple):
    """Where a tile's rows lie in a `[batch, head, token, column]` tensor."""

    batch: Any  # int64
    head: Any  # int64; of a pack, its first
    sibling: Any  # which head of the pack
    token: Any
    exists: Any
    live: Any  # only these are read; the others may hold NaN


@triton.constexpr_function
def _widths(dim: int) -> list[int]:
    if dim > 256:  # narrow parts let the widest heads fit a small shared memory
        return [128] * ((dim + 127) // 128)
    whole = max(16, 1 << (dim - 1).bit_length())
    rest = max(16, 1 << (dim - whole // 2 - 1).bit_length())
    return [whole // 2, rest] if whole // 2 + rest < whole else [whole]


@triton.constexpr_function
def part_count(dim: int) -> int:
    return len(_widths(dim))


@triton.constexpr_function
def part_start(dim: int, part: int) -> int:
    return sum(_widths(dim)[:part])


@triton.constexpr_function
def part_width(dim: int, part: int) -> int:
    return _widths(dim)[part]


@triton.jit
def flat_rows(block: tl.tensor, batch: tl.tensor, heads: tl.tensor, length: tl.tensor, ROWS: tl.constexpr) -> Rows:
    """One block of all `batch x heads x length` rows, for kernels that treat each row alone."""
    row = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    exists = row // length < batch.to(tl.int64) * heads
    token = (row % length).to(tl.int32)
    return Rows(row // length // heads, row // length % heads, token * 0, token, exists, exists)


@triton.jit
def of_split(rows: Rows, split: tl.tensor, batch: tl.tensor) -> Rows:
    """The same rows in a buffer of partial results, whose batch axis is `splits x batch`."""
    return Rows(
        rows.batch + tl.cast(split, tl.int64) * batch, rows.head, rows.sibling, rows.token, rows.exists, rows.live
    )


@triton.jit
def dead_or_alive(rows: Rows) -> Rows:
    """Rows to load without waiting for the plan, for a kernel in which a dead one's NaN stays in its own row."""
    return Rows(rows.batch, rows.head, rows.sibling, rows.token, rows.exists, rows.exists)


@triton.jit
def offsets(index: tl.tensor, stride: tl.tensor, strides: Strides) -> tl.tensor:
    """Within one batch row. They take half the registers where 32 bits suffice."""
    return index.to(tl.int64) * stride if strides.wide else index * tl.cast(stride, tl.int32)


@triton.jit
def row_addresses(base: tl.tensor, strides: Strides, rows: Rows) -> tl.tensor:
    of_pack = base + (rows.batch * strides.batch + rows.head * strides.head) * strides.unit
    of_sibling = offsets(rows.sibling, strides.head * strides.unit, strides)
    return of_pack + (of_sibling + offsets(rows.token, strides.token * strides.unit, strides))


@triton.jit
def _address(
    base: tl.tensor,
    strides: Strides,
    rows: Rows,
    wanted: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tuple:
    column, inside = first + tl.arange(0, WIDTH), wanted[:, None]
    if tl.constexpr(DIM) % WIDTH != 0:
        inside = inside & (column < DIM)[None, :]
    return row_addresses(base, strides, rows)[:, None] + offsets(column, strides.column, strides)[None, :], inside


@triton.jit
def load(base: tl.tensor, strides: Strides, rows: Rows, DIM: tl.constexpr) -> tl.tuple:
    parts = ()
    for part in tl.static_range(part_count(DIM)):
        address, inside = _address(base, strides, rows, rows.live, part_start(DIM, part), part_width(DIM, part), DIM)
        parts += (tl.load(address, inside, 0),)
    return parts


@triton.jit
def store(
    base: tl.tensor, strides: Strides, rows: Rows, parts: tl.tuple, DIM: tl.constexpr, ADD: tl.constexpr = False
) -> None:
    for part in tl.static_range(part_count(DIM)):
        address, inside = _address(base, strides, rows, rows.exists, part_start(DIM, part), part_width(DIM, part), DIM)
        if ADD:
            tl.atomic_add(address, parts[part], inside, sem="relaxed")
        else:
            tl.store(address, parts[part], inside)


@triton.jit
def zeros(ROWS: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    parts = ()
    for part in tl.static_range(part_count(DIM)):
        parts += (tl.zeros([ROWS, part_width(DIM, part)], tl.float32),)
    return parts


@triton.jit
def scaled(parts: tl.tuple, factor: tl.tensor) -> tl.tuple:
    result = ()
    for part in tl.static_range(len(parts)):
        result += (parts[part] * factor,)
    return result


@triton.jit
def scaled_or_zero(parts: tl.tuple, factor: tl.tensor, keep: tl.tensor) -> tl.tuple:
    """Zero in the rows not to keep, even where they hold NaN."""
    result = ()
    for part in tl.static_range(len(parts)):
        result += (tl.where(keep[:, None], parts[part] * factor, 0.0),)
    return result


@triton.jit
def added(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    result = ()
    for part in tl.static_range(len(a)):
        result += (a[part] + b[part],)
    return result


@triton.jit
def pair_products(a: tl.tuple, b: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """`a @ b.T`."""
    total = tl.dot(a[0], tl.trans(b[0]), input_precision=PRECISION)
    for part in tl.static_range(1, len(a)):
        total = tl.dot(a[part], tl.trans(b[part]), total, input_precision=PRECISION)
    return total


@triton.jit
def sliced_pair_products(
    a: tl.tensor,
    a_strides: Strides,
    a_rows: Rows,
    b: tl.tensor,
    b_strides: Strides,
    b_rows: Rows,
    DIM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`a @ b.T` from memory, in slices of the head: a wide fp32 tile, split in two for accuracy, fits nowhere."""
    total = tl.zeros([a_rows.token.shape[0], b_rows.token.shape[0]], tl.float32)
    for first in range(0, DIM, SLICE):
        a_address, a_inside = _address(a, a_strides, a_rows, a_rows.live, first, SLICE, DIM)
        b_address, b_inside = _address(b, b_strides, b_rows, b_rows.live, first, SLICE, DIM)
        a_slice, b_slice = tl.load(a_address, a_inside, 0.0), tl.load(b_address, b_inside, 0.0)
        total = tl.dot(a_slice, tl.trans(b_slice), total, input_precision=PRECISION)
    return total


@triton.jit
def add_weighted(total: tl.tuple, weights: tl.tensor, rows: tl.tuple, PRECISION: tl.constexpr) -> tl.tuple:
    """`total + weights @ rows`."""
    narrow = weights.to(rows[0].dtype)
    result = ()
    for part in tl.static_range(len(total)):
        result += (tl.dot(narrow, rows[part], total[part], input_precision=PRECISION),)
    return result
