"""The forward pass: an online softmax over the keys, and the kernel that joins the parts of a split one."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnmask.triton_kernels import operands, scores, walk
from attnmask.triton_kernels.arguments import Layout, Pointers
from attnmask.triton_kernels.constants import INF, LN_2, LOG2_E, LOG2_SUM, LOWEST, LSE, ROW_MAX, STAT_ROWS
from attnmask.triton_kernels.integers import clip
from attnmask.triton_kernels.operands import Rows
from attnmask.triton_kernels.walk import Step, Tile

# The merge loads this many splits at once, so that their latencies overlap.
MERGE_UNROLL = tl.constexpr(8)


class Softmax(NamedTuple):
    top: Any
    total: Any  # of exp2((score - top) * unit)
    weighted: Any  # values, by the same weights


@triton.jit
def empty_softmax(C: tl.constexpr) -> Softmax:
    return Softmax(tl.full([C.OWN], LOWEST, tl.float32), tl.zeros([C.OWN], tl.float32), operands.zeros(C.OWN, C.V_DIM))


@triton.jit
def absorb(
    state: Softmax,
    held: tl.tuple,
    at: Pointers,
    layout: Layout,
    tile: Tile,
    step: Step,
    TESTED: tl.constexpr,
    C: tl.constexpr,
) -> Softmax:
    """Takes one step's keys into the softmax. `held` is q, and with `HOLD_BIAS` also the bias."""
    # Loaded after the product, the bias would make Triton run the softmax in the layout of that load.
    bias = held[1] if C.HOLD_BIAS else scores.load_bias(at, layout, tile, step, C)
    k = operands.load(at.k, layout.k, step.rows, C.DIM)
    raw = scores.products(held[0], k, at, layout, tile, step, C)
    v = operands.load(at.v, layout.v, step.rows, C.V_DIM)
    score, _ = scores.score(raw, bias, at, layout, tile, step, TESTED, C)
    top = tl.maximum(state.top, tl.max(score, 1))
    weights = tl.exp2((score - top[:, None]) * layout.number.unit)
    shrink = tl.exp2((state.top - top) * layout.number.unit)
    total = state.total * shrink + tl.sum(weights, 1)
    if at.seed is not None:
        weights = tl.where(scores.kept(at, layout, tile, step, C), weights, 0.0)
    return Softmax(
        top, total, operands.add_weighted(operands.scaled(state.weighted, shrink[:, None]), weights, v, C.PRECISION)
    )


@triton.jit
def finish(state: Softmax, at: Pointers, layout: Layout, rows: Rows, C: tl.constexpr) -> None:
    """Adds the sink, normalises, and stores the output and the statistics."""
    empty = state.total == 0
    top, total = tl.where(empty, 0.0, state.top), tl.where(empty, 1.0, state.total)
    peak = top * layout.number.scale if C.RAW else top
    if at.sinks is None:
        share, log2_sum = 1 / total, tl.log2(total)
        lse = tl.where(empty, -INF, peak + log2_sum * LN_2)
    else:
        sink = tl.load(at.sinks + rows.head + rows.sibling, rows.exists, 0.0)
        lead = (sink - peak) * LOG2_E
        excess = tl.maximum(lead, 0.0)
        total = total * tl.exp2(-excess) + tl.exp2(tl.minimum(lead, 0.0, tl.PropagateNan.ALL))
        share, log2_sum = tl.exp2(-excess) / total, excess + tl.log2(total)
        lse = tl.where(empty, sink, tl.maximum(peak, sink) + tl.log2(total) * LN_2)
    if at.seed is not None:
        share *= layout.number.keep_scale

    out = operands.scaled_or_zero(state.weighted, share[:, None], ~empty)
    operands.store(at.out, layout.out, rows, out, C.V_DIM)
    if at.residual is not None:
        residual = ()
        for part in tl.static_range(len(out)):
            rounded = out[part].to(at.out.dtype.element_ty).to(tl.float32)
            difference = out[part].to(tl.int32, bitcast=True) - rounded.to(tl.int32, bitcast=True)
            residual += (clip(difference >> C.RESIDUAL_SHIFT, -128, 127).to(tl.int8),)
        operands.store(at.residual, layout.residual, rows, residual, C.V_DIM)
    stats, q_len = at.stats + scores.query_offsets(layout, rows, STAT_ROWS), layout.size.q_len
    tl.store(stats + LSE * q_len, lse, rows.exists)
    tl.store(stats + ROW_MAX * q_len, top, rows.exists)
    tl.store(stats + LOG2_SUM * q_len, tl.where(empty, INF, log2_sum), rows.exists)


@triton.jit
def attend(at: Pointers, layout: Layout, C: tl.constexpr) -> None:
    batch, pack, first, split = walk.locate(layout, C)
    tile = walk.open_tile(at, layout, batch, pack, first, C)
    q = operands.load(at.q, layout.q, operands.dead_or_alive(tile.rows), C.DIM)
    route = walk.find_route(at, layout, tile, split, C)
    state = walk.sweep(absorb, empty_softmax(C), (q,), at, layout, tile, route, C)
    if C.SPLIT:
        rows = operands.of_split(tile.rows, split, layout.size.batch)
        operands.store(at.split_out, layout.split_out, rows, state.weighted, C.V_DIM)
        stats = at.split_stats + 2 * scores.query_offsets(layout, rows)
        tl.store(stats, state.top, rows.exists)
        tl.store(stats + 1, state.total, rows.exists)
    else:
        finish(state, at, layout, tile.rows, C)


@triton.jit
def merge_splits(at: Pointers, layout: Layout, C: tl.constexpr) -> None:
    size = layout.size
    rows = operands.flat_rows(tl.program_id(0), size.batch, size.heads, size.q_len, C.OWN)
    state = empty_softmax(C)
    for group in range(0, size.splits, MERGE_UNROLL):
        for later in tl.static_range(MERGE_UNROLL):
            present = tl.where(rows.exists, group + later, size.splits) < size.splits
            part = operands.of_split(
                Rows(rows.batch, rows.head, rows.sibling, rows.token, present, present), group + later, size.batch
            )
            stats = at.split_stats + 2 * scores.query_offsets(layout, part)
            part_top = tl.load(stats, present, LOWEST)
            top = tl.maximum(state.top, part_top)
            old, new = tl.exp2((state.top - top) * layout.number.unit), tl.exp2((part_top - top) * layout.number.unit)
            weighted = operands.scaled(operands.load(at.split_out, layout.split_out, part, C.V_DIM), new[:, None])
            state = Softmax(
                top,
                state.total * old + tl.load(stats + 1, present, 0.0) * new,
                operands.added(operands.scaled(state.weighted, old[:, None]), weighted),
            )
    finish(state, at, layout, rows, C)
