"""The forward pass, and the kernel that combines the parts of a split one."""

import triton
import triton.language as tl

from attnmask.triton_kernels import operands, products, scores, softmax, walk
from attnmask.triton_kernels.arguments import Layout, Pointers
from attnmask.triton_kernels.constants import LOWEST, TAG
from attnmask.triton_kernels.products import Operand
from attnmask.triton_kernels.softmax import QuickSoftmax, Softmax
from attnmask.triton_kernels.walk import Block, Tile

# This many splits are loaded at once, so that their latencies overlap.
_COMBINE_UNROLL = tl.constexpr(8)


@triton.jit
def absorb(
    state: tl.tuple,
    held: tl.tuple,
    at: Pointers,
    layout: Layout,
    tile: Tile,
    block: Block,
    TESTED: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Takes a block's keys into either form of the softmax. `held` is q, and with `HOLD_BIAS` also the bias."""
    EXACT: tl.constexpr = TESTED or C.FP32
    # Loaded after the product, the bias would make Triton run the softmax in the layout of that load.
    bias = held[1] if C.HOLD_BIAS else scores.load_bias(at, layout, tile, block, C)
    k = products.load(at.k, layout.k, block.rows, C.DIM, C)
    raw = scores.dots(Operand(held[0], at.q, layout.q, tile.rows), Operand(k, at.k, layout.k, block.rows), C.DIM, C)
    v = products.load(at.v, layout.k if C.V_LIKE_K else layout.v, block.rows, C.V_DIM, C)
    score, _ = scores.score(raw, bias, at, layout, tile, block, TESTED, C)
    weights, state = softmax.weigh(state, score, layout) if EXACT else softmax.quick_weigh(state, score, at, layout)
    if at.seed is not None:
        weights = tl.where(scores.kept(at, layout, tile, block, C), weights, 0.0)
    acc = products.add_weighted(state.acc, weights, Operand(v, at.v, layout.v, block.rows), C.V_DIM, C)
    return Softmax(state[0], state[1], acc) if EXACT else QuickSoftmax(state[0], state[1], acc)


@triton.jit
def attnmask_fwd(at: Pointers, layout: Layout, C: tl.constexpr) -> None:
    batch, group, first, split = walk.locate(tl.program_id(0), layout, C)
    tile = walk.open_tile(at, layout, batch, group, first, C)
    held = (products.load(at.q, layout.q, operands.dead_or_alive(tile.rows), C.DIM, C),)
    route = walk.find_route(at, layout, tile, split, C)
    state = softmax.empty(C) if C.FP32 else softmax.quick_empty(at, C)
    state = walk.sweep(absorb, state, held, at, layout, tile, route, route.plain, False, C)
    acc_scale, void = tl.full([C.BLOCK_M], 1, tl.float32), False
    if not C.FP32:
        state, acc_scale, void = softmax.settle(state, at, layout, C)
    rest = walk.remaining(route, void)
    if (C.FIELDS > TAG or not C.FP32) and rest.blocks > 0:
        state = walk.sweep(
            absorb, softmax.resumed(state, acc_scale, void), held, at, layout, tile, route, rest, True, C
        )
        acc_scale = tl.full([C.BLOCK_M], 1, tl.float32)
    state, rows = (
        Softmax(state.row_max, state.row_sum, walk.without_dead(state.acc, tile, route)),
        walk.rows_again(layout, C),
    )
    if C.SPLIT:
        acc = operands.scaled(state.acc, acc_scale[:, None])
        products.store(at.split_out, layout.split_out, rows, acc, C.V_DIM, C)
        stats = scores.query_place(at.split_stats, layout, rows, 1, 2)
        tl.store(stats, state.row_max, rows.exists)
        tl.store(stats + 1, state.row_sum, rows.exists)
    else:
        softmax.finish(state, acc_scale, at, layout, rows, C)


@triton.jit
def attnmask_fwd_combine(at: Pointers, layout: Layout, C: tl.constexpr) -> None:
    size = layout.size
    rows = operands.flat_rows(tl.program_id(0), size.batch, size.heads, size.q_len, C.BLOCK_M)
    row_max, row_sum, acc = softmax.empty(C)
    for first in range(0, size.splits, _COMBINE_UNROLL):
        maxima, sums, accs = (), (), ()
        for split in tl.static_range(_COMBINE_UNROLL):
            present = tl.where(rows.exists, first + split, size.splits) < size.splits
            part = operands.of_split(operands.only(rows, present), first + split, size.batch)
            stats = scores.query_place(at.split_stats, layout, part, 1, 2)
            maxima += (tl.load(stats, present, LOWEST),)
            sums += (tl.load(stats + 1, present, 0.0),)
            accs += (operands.load(at.split_out, layout.split_out, part, C.V_DIM),)
        before = row_max
        for split in tl.static_range(_COMBINE_UNROLL):
            row_max = tl.maximum(row_max, maxima[split])
        rescale = tl.exp2((before - row_max) * layout.number.scale_log2)
        row_sum, acc = row_sum * rescale, operands.scaled(acc, rescale[:, None])
        for split in tl.static_range(_COMBINE_UNROLL):
            weight = tl.exp2((maxima[split] - row_max) * layout.number.scale_log2)
            row_sum += sums[split] * weight
            acc = operands.added(acc, operands.scaled(accs[split], weight[:, None]))
    softmax.finish(Softmax(row_max, row_sum, acc), 1.0, at, layout, rows, C)
