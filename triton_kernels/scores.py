"""The score pipeline (scale, softcap, bias, mask) and dropout, shared by all kernels in either orientation."""

import triton
import triton.language as tl

from attnmask.triton_kernels.arguments import Layout, Pointers
from attnmask.triton_kernels.constants import DRAW_BITS, INF, LOG2_E, MIX_A, MIX_B
from attnmask.triton_kernels.integers import mix, shift_right
from attnmask.triton_kernels.launch import Strides
from attnmask.triton_kernels.operands import Rows, offsets, pair_products, row_addresses, sliced_pair_products
from attnmask.triton_kernels.walk import Step, Tile, hide


@triton.jit
def by_query(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Spreads one value for each query over a tile."""
    return x[None, :] if C.BY_KEY else x[:, None]


@triton.jit
def by_key(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return x[:, None] if C.BY_KEY else x[None, :]


@triton.jit
def sides(tile: Tile, step: Step, C: tl.constexpr) -> tl.tuple:
    """The queries' rows and the keys'."""
    return (step.rows, tile.rows) if C.BY_KEY else (tile.rows, step.rows)


@triton.jit
def query_offsets(layout: Layout, queries: Rows, ROWS: tl.constexpr = 1) -> tl.tensor:
    """Into the first row of a contiguous `[B, Hq, ROWS, Lq]`."""
    pitch = ROWS * layout.size.q_len
    return (queries.batch * layout.size.heads + queries.head) * pitch + (queries.sibling * pitch + queries.token)


@triton.jit
def products(
    of_queries: tl.tuple,
    of_keys: tl.tuple,
    at: Pointers,
    layout: Layout,
    tile: Tile,
    step: Step,
    C: tl.constexpr,
    VALUES: tl.constexpr = False,
) -> tl.tensor:
    """`q . k` for each pair, or with `VALUES`, `grad_out . v`. With `SLICED`, the loaded operands go unused."""
    if C.SLICED:
        queries, keys = sides(tile, step, C)
        if VALUES and C.BY_KEY:
            result = sliced_pair_products(
                at.v, layout.v, keys, at.grad_out, layout.grad_out, queries, C.V_DIM, C.PRECISION
            )
        elif VALUES:
            result = sliced_pair_products(
                at.grad_out, layout.grad_out, queries, at.v, layout.v, keys, C.V_DIM, C.PRECISION
            )
        elif C.BY_KEY:
            result = sliced_pair_products(at.k, layout.k, keys, at.q, layout.q, queries, C.DIM, C.PRECISION)
        else:
            result = sliced_pair_products(at.q, layout.q, queries, at.k, layout.k, keys, C.DIM, C.PRECISION)
    elif C.BY_KEY:
        result = pair_products(of_keys, of_queries, C.PRECISION)
    else:
        result = pair_products(of_queries, of_keys, C.PRECISION)
    return result


@triton.jit
def table_entries(at: Pointers, layout: Layout, queries: Rows, keys: Rows, C: tl.constexpr) -> tl.tensor:
    of_query = tl.load(at.q_index + queries.token, queries.exists, 0)
    of_key = tl.load(at.k_index + keys.token, keys.exists, 0)
    entry = by_query(of_query, C) + by_key(of_key, C)
    return tl.minimum(tl.maximum(entry, 0), layout.table.entries - 1).to(tl.int32)


@triton.jit
def _widen(bias: tl.tensor, HIDES: tl.constexpr) -> tl.tensor:
    wide = bias.to(tl.float32)
    return tl.where(wide < HIDES, -INF, wide)


@triton.jit
def _load_dense_bias(
    base: tl.tensor, strides: Strides, layout: Layout, queries: Rows, keys: Rows, step: Step, C: tl.constexpr
) -> tl.tensor:
    # Rounding to whole vectors changes neither a step's start nor the length, but shows the compiler their alignment.
    key = keys.token if C.BY_KEY else step.first // strides.unit * strides.unit + tl.arange(0, C.STREAMED)
    inside = key < layout.size.kv_len // strides.unit * strides.unit
    column = offsets(key, strides.column, strides)
    if C.KEY_BIAS:
        row = base + (queries.batch * strides.batch + queries.head * strides.head) * strides.unit
        bias = by_key(tl.load(row + column, inside, 0.0), C)
    else:
        address = by_query(row_addresses(base, strides, queries), C) + by_key(column, C)
        bias = tl.load(address, by_key(inside, C) & by_query(queries.exists, C), 0.0)
    return bias


@triton.jit
def load_bias(at: Pointers, layout: Layout, tile: Tile, step: Step, C: tl.constexpr) -> tl.tensor:
    """The sum of the call's biases in fp32, broadcastable to the tile; 0 if it has none."""
    queries, keys = sides(tile, step, C)
    total = tl.zeros([1, 1], tl.float32)
    if at.bias is not None:
        total = _widen(_load_dense_bias(at.bias, layout.bias, layout, queries, keys, step, C), C.BIAS_HIDES)
    if at.table is not None:
        head = at.table + (queries.head + queries.sibling) * layout.table.head
        entry = table_entries(at, layout, queries, keys, C).to(tl.int64) * layout.table.entry
        looked_up = _widen(tl.load(by_query(head, C) + entry), C.TABLE_HIDES)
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
def score(
    raw: tl.tensor,
    bias: tl.tensor,
    at: Pointers,
    layout: Layout,
    tile: Tile,
    step: Step,
    TESTED: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Scores in the units of `Call.raw_scores`, `-inf` where hidden; and the softcap's slope."""
    scores, factor, slope = raw, layout.number.scale, 1.0
    if C.SOFTCAP:
        scores, factor = _tanh(raw * (factor / layout.number.softcap)), layout.number.softcap
        slope = 1 - scores * scores
    if not C.RAW:  # spelt out as one operation, so that every kernel rounds a huge bias alike
        scores = tl.fma(scores, tl.full(scores.shape, factor, tl.float32), tl.broadcast_to(bias, scores.shape))
    return hide(scores, at, layout, tile, step, TESTED, C), slope


@triton.jit
def kept(at: Pointers, layout: Layout, tile: Tile, step: Step, C: tl.constexpr) -> tl.tensor:
    """The pairs that dropout keeps: `attnmask.core.dropout.kept`."""
    queries, keys = sides(tile, step, C)
    seed = tl.load(at.seed)
    low, high = seed.to(tl.int32), (seed >> 32).to(tl.int32)
    of_query = mix(mix(query_offsets(layout, queries).to(tl.int32) ^ low) + high)
    x = (by_query(of_query, C) ^ by_key(mix(mix(keys.token ^ high) - low), C)) * MIX_A
    return shift_right((x ^ shift_right(x, 15)) * MIX_B, 32 - DRAW_BITS) >= layout.number.keep_threshold
