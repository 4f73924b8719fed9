"""The forward pass's softmax, in two forms.

The *exact* form is the usual online softmax, which subtracts the running maximum and rescales `acc` at every block.
The *quick* form serves the plain blocks of 16-bit calls. bf16 has fp32's range, so its weights are `exp2(logit)` with
nothing subtracted and nothing to rescale; fp16 shifts them within the FMA that scales. Either way the maximum is kept,
and `settle` turns the result into the exact form's, or reports that the logits were out of range.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from attnmask.triton_kernels import operands, products, scores
from attnmask.triton_kernels.arguments import Layout, Pointers
from attnmask.triton_kernels.constants import (
    HUGE_LOGIT,
    INF,
    INTERPRETED,
    LN_2,
    LOG2_E,
    LOG2_SUM,
    LOWEST,
    LSE,
    ROW_MAX,
    STAT_ROWS,
)
from attnmask.triton_kernels.operands import Rows

# Four lanes hold a row, in turns of two columns. Sums across them wait until the loop has ended.
_LANES = tl.constexpr(4)
# Base-2 logits. Up to the first, unshifted weights leave values all the range that a product of q and k has. Beyond it
# `acc` is checked, and below the second the weights themselves near fp32's least.
_MODEST_LOGIT, _LEAST_LOGIT = tl.constexpr(32.0), tl.constexpr(-80.0)


class Softmax(NamedTuple):
    row_max: Any
    row_sum: Any  # of exp2((score - row_max) * scale_log2)
    acc: Any  # the values, by the same weights


class QuickSoftmax(NamedTuple):
    lane_max: Any  # [BLOCK_M, _LANES], or for fp16 the whole row's
    lane_sum: Any
    acc: Any


@triton.jit
def empty(C: tl.constexpr) -> Softmax:
    zeros = tl.zeros([C.BLOCK_M], tl.float32)
    return Softmax(zeros + LOWEST, zeros, operands.zeros(C.BLOCK_M, C.V_DIM, C.SLICED))


@triton.jit
def weigh(state: Softmax, score: tl.tensor, layout: Layout) -> tl.tuple:
    """A block's weights, and the state that is ready for them."""
    row_max = tl.maximum(state.row_max, tl.max(score, 1))
    weights = tl.exp2((score - row_max[:, None]) * layout.number.scale_log2)
    rescale = tl.exp2((state.row_max - row_max) * layout.number.scale_log2)
    row_sum = state.row_sum * rescale + tl.sum(weights, 1)
    return weights, Softmax(row_max, row_sum, operands.scaled(state.acc, rescale[:, None]))


@triton.jit
def quick_empty(at: Pointers, C: tl.constexpr) -> QuickSoftmax:
    zeros = tl.zeros([C.BLOCK_M, _LANES], tl.float32)
    lane_max = tl.full([C.BLOCK_M], -INF, tl.float32) if at.out.dtype.element_ty == tl.float16 else zeros - INF
    return QuickSoftmax(lane_max, zeros, operands.zeros(C.BLOCK_M, C.V_DIM, C.SLICED))


@triton.jit
def _by_lane(x: tl.tensor) -> tl.tensor:
    return x.reshape(x.shape[0], x.shape[1] // (2 * _LANES), _LANES, 2)


@triton.jit
def _shift(row_max: tl.tensor, layout: Layout) -> tl.tensor:
    return tl.maximum(row_max * layout.number.scale_log2, -HUGE_LOGIT)


@triton.jit
def quick_weigh(state: QuickSoftmax, score: tl.tensor, at: Pointers, layout: Layout) -> tl.tuple:
    lane_max, lane_sum, acc = state
    if at.out.dtype.element_ty == tl.float16:
        lane_max = tl.maximum(lane_max, tl.max(score, 1))
        shift = _shift(lane_max, layout)
        rescale = tl.exp2(_shift(state.lane_max, layout) - shift)[:, None]
        weights = tl.exp2(scores.fma(score, layout.number.scale_log2, -shift[:, None]))
        lane_sum, acc = lane_sum * rescale, operands.scaled(acc, rescale)
    else:
        lane_max = tl.maximum(lane_max, tl.max(tl.max(_by_lane(score), 3), 1))
        weights = tl.exp2(score * layout.number.scale_log2)
    return weights, QuickSoftmax(lane_max, lane_sum + tl.sum(tl.sum(_by_lane(weights), 3), 1), acc)


@triton.jit
def settle(state: QuickSoftmax, at: Pointers, layout: Layout, C: tl.constexpr) -> tl.tuple:
    """The exact form's state, a factor that its `acc` still lacks, and whether both are void."""
    SHIFTED: tl.constexpr = at.out.dtype.element_ty == tl.float16
    row_max, total = state.lane_max if SHIFTED else tl.max(state.lane_max, 1), tl.sum(state.lane_sum, 1)
    unseen = (total == 0) & ((row_max == -INF) | (row_max < scores.hidden_below(C.BIAS_HIDES, C.TABLE_HIDES)))
    logit = tl.where(unseen, 0.0, row_max * layout.number.scale_log2)
    if SHIFTED:
        largest = tl.exp2(scores.fma(row_max, layout.number.scale_log2, -logit))
        void = tl.max(tl.abs(logit)) > HUGE_LOGIT
    else:
        largest, void = tl.exp2(logit), tl.max(tl.abs(logit)) > _MODEST_LOGIT
        if void:
            norm = operands.row_norms(state.acc)
            in_range = (logit > _LEAST_LOGIT) & (norm > 2.0**-100) & (norm < INF) & (total < 2.0**120)
            void = tl.min((in_range | (tl.abs(logit) <= _MODEST_LOGIT)).to(tl.int32)) == 0
    # As in the exact form, where it is 1, the largest weight is to bring no rounding into the output.
    multiplied = total - largest + largest.to(at.out.dtype.element_ty).to(tl.float32)
    row_sum = tl.where(unseen, 0.0, tl.where(total == largest, 1.0, total / largest))
    acc_scale = tl.where(unseen, 0.0, row_sum / multiplied)
    return Softmax(tl.where(unseen, LOWEST, row_max), row_sum, state.acc), acc_scale, void


@triton.jit
def resumed(state: Softmax, acc_scale: tl.tensor, void: tl.tensor) -> Softmax:
    """What `settle` found, for the exact form to go on from."""
    acc = operands.zeroed(operands.scaled(state.acc, acc_scale[:, None]), void)
    return Softmax(tl.where(void, LOWEST, state.row_max), tl.where(void, 0.0, state.row_sum), acc)


@triton.jit
def _log2(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Exactly 0 at 1. The hardware's is within 2 ** -22, at a twentieth of the cost."""
    return tl.log2(x) if C.FP32 or INTERPRETED else tl.where(x == 1, 0.0, libdevice.fast_log2f(x))


@triton.jit
def finish(state: Softmax, acc_scale: tl.tensor, at: Pointers, layout: Layout, rows: Rows, C: tl.constexpr) -> None:
    """Adds the sink, normalises, and stores the output and the statistics."""
    unseen = state.row_sum == 0
    if not C.RAW:
        unseen |= (state.row_max < scores.hidden_below(C.BIAS_HIDES, C.TABLE_HIDES)) & (state.row_sum > 0)
    row_max, row_sum = tl.where(unseen, 0.0, state.row_max), tl.where(unseen, 1.0, state.row_sum)
    logit = row_max * layout.number.scale if C.RAW else row_max
    if at.sinks is None:
        normaliser, log2_sum = acc_scale / row_sum, _log2(row_sum, C)
        lse = tl.where(unseen, -INF, logit + log2_sum * LN_2)
    else:
        sink = tl.load(at.sinks + rows.head + rows.sibling, rows.exists, 0.0)
        lead = (sink - logit) * LOG2_E
        excess = tl.maximum(lead, 0.0)
        row_sum = row_sum * tl.exp2(-excess) + tl.exp2(tl.minimum(lead, 0.0, tl.PropagateNan.ALL))
        normaliser, log2_sum = acc_scale * tl.exp2(-excess) / row_sum, excess + _log2(row_sum, C)
        lse = tl.where(unseen, sink, tl.maximum(logit, sink) + _log2(row_sum, C) * LN_2)
    if at.seed is not None:
        normaliser *= layout.number.keep_scale

    out = operands.scaled(state.acc, normaliser[:, None])
    if not C.RAW:  # a bias too can leave a row with nothing
        out = operands.zeroed(out, unseen[:, None])
    products.store(at.out, layout.out, rows, out, C.V_DIM, C)
    if at.residual is not None:
        operands.store(at.residual, layout.residual, rows, _residual(out, at, C), C.V_DIM)
    stats, q_len = scores.query_place(at.stats, layout, rows, STAT_ROWS), layout.size.q_len
    tl.store(stats + LSE * q_len, lse, rows.exists)
    tl.store(stats + ROW_MAX * q_len, row_max, rows.exists)
    tl.store(stats + LOG2_SUM * q_len, tl.where(unseen, INF, log2_sum), rows.exists)


@triton.jit
def _residual(out: tl.tuple, at: Pointers, C: tl.constexpr) -> tl.tuple:
    """As attnmask/core/residual.py defines it. Only fp16's subnormal numbers can fall below the least byte."""
    residual = ()
    for part in tl.static_range(len(out)):
        rounded = out[part].to(at.out.dtype.element_ty).to(tl.float32)
        difference = out[part].to(tl.int32, bitcast=True) - rounded.to(tl.int32, bitcast=True)
        byte = tl.minimum(difference >> C.RESIDUAL_SHIFT, 127)
        residual += ((tl.maximum(byte, -128) if at.out.dtype.element_ty == tl.float16 else byte).to(tl.int8),)
    return residual
