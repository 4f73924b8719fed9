"""The score pipeline (scale, softcap, bias, mask) and dropout, shared by all kernels in either orientation."""

import triton
import triton.language as tl

from attnmask.triton_kernels.arguments import Layout, Pointers
from attnmask.triton_kernels.constants import DRAW_BITS, INF, LOG2_E, MIX_A, MIX_B
from attnmask.triton_kernels.integers import mix, shift_right
from attnmask.triton_kernels.launch import Strides
from attnmask.triton_kernels.operands import Rows, first_address, offsets, row_offsets, tokens
from attnmask.triton_kernels.products import Operand, pair_products
from attnmask.triton_kernels.walk import Block, Tile, hide


@triton.jit
def by_query(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Spreads one value for each query over a tile."""
    return x[None, :] if C.BY_KEY else x[:, None]


@triton.jit
def by_key(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return x[:, None] if C.BY_KEY else x[None, :]


@triton.jit
def sides(tile: Tile, block: Block, C: tl.constexpr) -> tl.tuple:
    """The queries' rows and the keys'."""
    return (block.rows, tile.rows) if C.BY_KEY else (tile.rows, block.rows)


@triton.jit
def query_place(
    base: tl.tensor, layout: Layout, queries: Rows, ROWS: tl.constexpr = 1, SIZE: tl.constexpr = 1
) -> tl.tensor:
    """In the first row of a contiguous `[B, Hq, ROWS, Lq, SIZE]`."""
    pitch = ROWS * layout.size.q_len
    start = base + ((queries.batch * layout.size.heads + queries.head) * pitch + queries.first) * SIZE
    return start + (queries.sibling * pitch + queries.offset) * SIZE


@triton.jit
def dots(of_queries: Operand, of_keys: Operand, DIM: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """One dot product for each pair."""
    return pair_products(of_keys, of_queries, DIM, C) if C.BY_KEY else pair_products(of_queries, of_keys, DIM, C)


@triton.jit
def table_entries(at: Pointers, layout: Layout, queries: Rows, keys: Rows, C: tl.constexpr) -> tl.tensor:
    of_query = tl.load(at.q_index + tokens(queries), queries.exists, 0)
    of_key = tl.load(at.k_index + tokens(keys), keys.exists, 0)
    entry = by_query(of_query, C) + by_key(of_key, C)
    return tl.minimum(tl.maximum(entry, 0), layout.table.entries - 1).to(tl.int32)


@triton.constexpr_function
def hidden_below(bias_hides: float, table_hides: float) -> float:
    """A lone bias with fp32's range hides its pairs with no test, since they weigh nothing beside any other score.

    A row whose maximum is below this then has only such pairs. It is `-inf` where each pair is tested.
    """
    lone, hides = (bias_hides == 0) != (table_hides == 0), min(bias_hides, table_hides)
    return hides if lone and hides < -1e38 else -float("inf")


@triton.jit
def _widen(bias: tl.tensor, HIDES: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    wide = bias.to(tl.float32)
    if hidden_below(C.BIAS_HIDES, C.TABLE_HIDES) == -INF:
        wide = tl.where(wide < HIDES, -INF, wide)
    return wide


@triton.jit
def _load_dense_bias(
    base: tl.tensor, strides: Strides, layout: Layout, queries: Rows, keys: Rows, C: tl.constexpr
) -> tl.tensor:
    # Rounding to whole vectors shows the compiler their alignment. Only a padded copy's length changes by it.
    first = keys.first // strides.unit * strides.unit
    inside = keys.offset < (layout.size.kv_len + strides.unit - 1) // strides.unit * strides.unit - first
    base += offsets(first, strides.column, strides)
    column = offsets(keys.offset, strides.column, strides)
    if C.KEY_BIAS:
        row = base + (queries.batch * strides.batch + queries.head * strides.head) * strides.unit
        bias = by_key(tl.load(row + column, inside, 0.0), C)
    else:
        address = first_address(base, strides, queries) + (
            by_query(row_offsets(strides, queries), C) + by_key(column, C)
        )
        bias = tl.load(address, by_key(inside, C) & by_query(queries.exists, C), 0.0)
    return bias


@triton.jit
def load_bias(at: Pointers, layout: Layout, tile: Tile, block: Block, C: tl.constexpr) -> tl.tensor:
    """The sum of the call's biases in fp32, broadcastable to the tile; 0 if it has none."""
    queries, keys = sides(tile, block, C)
    total = tl.zeros([1, 1], tl.float32)
    if at.bias is not None:
        total = _widen(_load_dense_bias(at.bias, layout.bias, layout, queries, keys, C), C.BIAS_HIDES, C)
    if at.table is not None:
        head = at.table + (queries.head + queries.sibling) * layout.table.head
        entry = table_entries(at, layout, queries, keys, C).to(tl.int64) * layout.table.entry
        looked_up = _widen(tl.load(by_query(head, C) + entry), C.TABLE_HIDES, C)
        total = looked_up if at.bias is None else total + looked_up
    return total


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Accurate to fp32 near 0 too, where the exponential form cancels and a Pade approximant takes over."""
    square, decay = x * x, tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    near = square < 0.5
    above = tl.where(near, x * (945.0 + square * (105.0 + square)), tl.where(x < 0, decay - 1, 1 - decay))
    return above / tl.where(near, 945.0 + square * (420.0 + 15.0 * square), 1 + decay)


@triton.jit
def fma(x: tl.tensor, factor: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """Spelt out as one operation, so that every kernel rounds it alike."""
    return tl.fma(x, tl.full(x.shape, factor, tl.float32), tl.broadcast_to(addend, x.shape))


@triton.jit
def score(
    raw: tl.tensor,
    bias: tl.tensor,
    at: Pointers,
    layout: Layout,
    tile: Tile,
    block: Block,
    TESTED: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Scores in the units of `Call.raw_scores`, `-inf` where hidden; and the softcap's slope."""
    scores, factor, slope = raw, layout.number.scale, 1.0
    if C.SOFTCAP:
        scores, factor = _tanh(raw * (factor / layout.number.softcap)), layout.number.softcap
        slope = 1 - scores * scores
    if not C.RAW:
        scores = fma(scores, factor, bias)
    return hide(scores, at, layout, tile, block, TESTED, C), slope


@triton.jit
def kept(at: Pointers, layout: Layout, tile: Tile, block: Block, C: tl.constexpr) -> tl.tensor:
    """The pairs that dropout keeps: `attnmask.core.dropout.kept`."""
    queries, keys = sides(tile, block, C)
    seed = tl.load(at.seed)
    low, high = seed.to(tl.int32), (seed >> 32).to(tl.int32)
    of_query = mix(mix(query_place(0, layout, queries).to(tl.int32) ^ low) + high)
    x = (by_query(of_query, C) ^ by_key(mix(mix(tokens(keys) ^ high) - low), C)) * MIX_A
    return shift_right((x ^ shift_right(x, 15)) * MIX_B, 32 - DRAW_BITS) >= layout.number.keep_threshold
