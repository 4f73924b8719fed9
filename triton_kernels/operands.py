"""Loads and stores of tiles of q, k, v and their gradients.

A tile is a tuple of parts along the head axis, each a power of two wide, so that a head of 72 runs as 64 + 16, not 128.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnmask.triton_kernels.launch import Strides

# A `SLICED` program sums this many of a result's columns, in two parts.
SLICE = tl.constexpr(128)


class Rows(NamedTuple):
    """Where a tile's rows lie in a `[batch, head, token, column]` tensor.

    A token is a scalar plus an offset, so that only the scalar changes from one block to the next.
    """

    batch: Any  # int64
    head: Any  # int64; of a group, its first
    sibling: Any  # which head of the group
    first: Any
    offset: Any
    exists: Any
    live: Any  # only these are read; the others may hold NaN


@triton.constexpr_function
def _widths(dim: int, sliced: bool) -> list[int]:
    if sliced:
        return [SLICE.value // 2] * 2
    if dim > 256:  # narrow parts let the widest heads fit a small shared memory
        return [128] * ((dim + 127) // 128)
    whole = max(16, 1 << (dim - 1).bit_length())
    rest = max(16, 1 << (dim - whole // 2 - 1).bit_length())
    return [whole // 2, rest] if whole // 2 + rest < whole else [whole]


@triton.constexpr_function
def part_count(dim: int, sliced: bool) -> int:
    return len(_widths(dim, sliced))


@triton.constexpr_function
def part_start(dim: int, sliced: bool, part: int) -> int:
    return sum(_widths(dim, sliced)[:part])


@triton.constexpr_function
def part_width(dim: int, sliced: bool, part: int) -> int:
    return _widths(dim, sliced)[part]


@triton.jit
def tokens(rows: Rows) -> tl.tensor:
    return rows.first + rows.offset


@triton.jit
def flat_rows(block: tl.tensor, batch: tl.tensor, heads: tl.tensor, length: tl.tensor, ROWS: tl.constexpr) -> Rows:
    """One block of all `batch x heads x length` rows, for kernels that treat each row alone."""
    row = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    exists = row // length < batch.to(tl.int64) * heads
    token = (row % length).to(tl.int32)
    return Rows(row // length // heads, row // length % heads, token * 0, block * 0, token, exists, exists)


@triton.jit
def moved(rows: Rows, batch: tl.tensor, head: tl.tensor) -> Rows:
    """The same tokens elsewhere, such as in a buffer of partial results."""
    return Rows(batch, head, rows.sibling, rows.first, rows.offset, rows.exists, rows.live)


@triton.jit
def of_split(rows: Rows, split: tl.tensor, batch: tl.tensor) -> Rows:
    """In a buffer whose batch axis is `splits x batch`."""
    return moved(rows, rows.batch + tl.cast(split, tl.int64) * batch, rows.head)


@triton.jit
def only(rows: Rows, wanted: tl.tensor) -> Rows:
    return Rows(rows.batch, rows.head, rows.sibling, rows.first, rows.offset, wanted, wanted)


@triton.jit
def dead_or_alive(rows: Rows) -> Rows:
    """Rows to load without waiting for the plan, for a kernel in which a dead one's NaN stays in its own row."""
    return only(rows, rows.exists)


@triton.jit
def offsets(index: tl.tensor, stride: tl.tensor, strides: Strides) -> tl.tensor:
    """Within one batch row. They take half the registers where 32 bits suffice."""
    return index.to(tl.int64) * stride if strides.wide else index * tl.cast(stride, tl.int32)


@triton.jit
def first_address(base: tl.tensor, strides: Strides, rows: Rows) -> tl.tensor:
    start = base + (rows.batch * strides.batch + rows.head * strides.head) * strides.unit
    return start + offsets(rows.first, strides.token * strides.unit, strides)


@triton.jit
def row_offsets(strides: Strides, rows: Rows) -> tl.tensor:
    of_sibling = offsets(rows.sibling, strides.head * strides.unit, strides)
    return of_sibling + offsets(rows.offset, strides.token * strides.unit, strides)


@triton.jit
def row_addresses(base: tl.tensor, strides: Strides, rows: Rows) -> tl.tensor:
    return first_address(base, strides, rows) + row_offsets(strides, rows)


@triton.jit
def address(
    base: tl.tensor,
    strides: Strides,
    rows: Rows,
    wanted: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tuple:
    """Of `WIDTH` columns from `first`, and which of them to touch."""
    column, inside = tl.arange(0, WIDTH), wanted[:, None]
    if tl.constexpr(DIM) % WIDTH != 0 or (isinstance(first, tl.tensor) and tl.constexpr(DIM) % SLICE != 0):
        inside = inside & (first + column < DIM)[None, :]
    start = first_address(base, strides, rows) + offsets(tl.cast(first, tl.int32), strides.column, strides)
    if len(start.shape) == 1:  # each row has a batch row and a head of its own
        start = start[:, None]
    return start + (row_offsets(strides, rows)[:, None] + offsets(column, strides.column, strides)[None, :]), inside


@triton.jit
def load(base: tl.tensor, strides: Strides, rows: Rows, DIM: tl.constexpr) -> tl.tuple:
    parts = ()
    for part in tl.static_range(part_count(DIM, False)):
        place, inside = address(
            base, strides, rows, rows.live, part_start(DIM, False, part), part_width(DIM, False, part), DIM
        )
        parts += (tl.load(place, inside, 0),)
    return parts


@triton.jit
def store(base: tl.tensor, strides: Strides, rows: Rows, parts: tl.tuple, DIM: tl.constexpr) -> None:
    for part in tl.static_range(len(parts)):
        place, inside = address(
            base, strides, rows, rows.exists, part_start(DIM, False, part), parts[part].shape[1], DIM
        )
        tl.store(place, parts[part], inside)


@triton.jit
def zeros(ROWS: tl.constexpr, DIM: tl.constexpr, SLICED: tl.constexpr) -> tl.tuple:
    parts = ()
    for part in tl.static_range(part_count(DIM, SLICED)):
        parts += (tl.zeros([ROWS, part_width(DIM, SLICED, part)], tl.float32),)
    return parts


@triton.jit
def scaled(parts: tl.tuple, factor: tl.tensor) -> tl.tuple:
    result = ()
    for part in tl.static_range(len(parts)):
        result += (parts[part] * factor,)
    return result


@triton.jit
def zeroed(parts: tl.tuple, where: tl.tensor) -> tl.tuple:
    result = ()
    for part in tl.static_range(len(parts)):
        result += (tl.where(where, 0.0, parts[part]),)
    return result


@triton.jit
def added(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    result = ()
    for part in tl.static_range(len(a)):
        result += (a[part] + b[part],)
    return result


@triton.jit
def row_norms(parts: tl.tuple) -> tl.tensor:
    """The 1-norm of each row."""
    total = tl.sum(tl.abs(parts[0]), 1)
    for part in tl.static_range(1, len(parts)):
        total += tl.sum(tl.abs(parts[part]), 1)
    return total
