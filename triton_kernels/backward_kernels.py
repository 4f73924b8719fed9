"""The backward pass with no atomics: one kernel holds queries and sums dq, the other holds keys and sums dk and dv.

As in softmax.py there are two forms. The *quick* one needs only a query's base-2 LSE and delta. The *exact* one keeps
the maximum apart from the sum, and drops what cancels where one key has all the weight (see `Gradients`). It serves
fp32, tested blocks, and *delicate* tiles of queries: those with a huge logit, or with nothing but such rows.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnmask.triton_kernels import operands, products, scores, walk
from attnmask.triton_kernels.arguments import Layout, Pointers
from attnmask.triton_kernels.constants import HUGE_LOGIT, INF, LOG2_SUM, ROW_MAX, STAT_ROWS, TAG
from attnmask.triton_kernels.integers import opaque
from attnmask.triton_kernels.operands import Rows
from attnmask.triton_kernels.products import Operand
from attnmask.triton_kernels.walk import Block, Tile

RECORD_SIZE = tl.constexpr(4)


class Record(NamedTuple):
    """What the kernels know of a query. The fields lie side by side, so that one load a row fetches them."""

    delta: Any
    shift: Any  # minus the base-2 LSE. NaN in a delicate tile, which spoils whatever the quick form makes of it
    row_max: Any
    log2_sum: Any


class Queries(NamedTuple):
    q: Any
    grad_out: Any
    record: Record


class Keys(NamedTuple):
    k: Any
    v: Any


@triton.jit
def _out_dot_grad(at: Pointers, layout: Layout, rows: Rows, grad_out: tl.tuple, C: tl.constexpr) -> tl.tensor:
    out = ()
    if not C.SLICED:
        rounded = operands.load(at.out, layout.out, rows, C.V_DIM)
        if at.residual is not None:
            residual = operands.load(at.residual, layout.residual, rows, C.V_DIM)
        for part in tl.static_range(len(rounded)):
            bits = rounded[part].to(tl.float32).to(tl.int32, bitcast=True)
            if at.residual is not None:
                bits += residual[part].to(tl.int32) * (1 << C.RESIDUAL_SHIFT)
            out += (bits.to(tl.float32, bitcast=True),)
    return products.row_dots(
        Operand(out, at.out, layout.out, rows), Operand(grad_out, at.grad_out, layout.grad_out, rows), C.V_DIM, C
    )


@triton.jit
def prepare_queries(at: Pointers, layout: Layout, rows: Rows, MAY_BE_QUICK: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Loads a tile of queries and makes their records. Also returns whether the tile is delicate."""
    grad_out = products.load(at.grad_out, layout.grad_out, rows, C.V_DIM, C)
    stats, q_len = scores.query_place(at.stats, layout, rows, STAT_ROWS), layout.size.q_len
    row_max = tl.load(stats + ROW_MAX * q_len, rows.live, 0.0)
    log2_sum = tl.load(stats + LOG2_SUM * q_len, rows.live, INF)
    unseen, logit = log2_sum == INF, row_max * layout.number.scale_log2
    delicate = True
    if MAY_BE_QUICK:
        ordinary = (~unseen & (log2_sum != 0)).to(tl.int32)
        delicate = tl.max(tl.where(tl.abs(logit) > HUGE_LOGIT, 2, ordinary)) != 1
    delta = tl.where(unseen | (delicate & (log2_sum == 0)), 0.0, _out_dot_grad(at, layout, rows, grad_out, C))
    if at.grad_lse is not None:
        delta -= tl.load(scores.query_place(at.grad_lse, layout, rows), ~unseen, 0.0)
    record = Record(delta, tl.where(delicate & ~unseen, float("nan"), -logit - log2_sum), row_max, log2_sum)
    return Queries(products.load(at.q, layout.q, rows, C.DIM, C), grad_out, record), delicate


@triton.jit
def store_records(record: Record, at: Pointers, layout: Layout, rows: Rows) -> None:
    fields = tl.join(tl.join(record.delta, record.row_max), tl.join(record.shift, record.log2_sum))
    place = scores.query_place(at.records, layout, rows, 1, RECORD_SIZE)[:, None] + tl.arange(0, RECORD_SIZE)[None, :]
    tl.store(place, fields.reshape(place.shape), rows.exists[:, None])


@triton.jit
def load_queries(at: Pointers, layout: Layout, rows: Rows, EXACT: tl.constexpr, C: tl.constexpr) -> Queries:
    place = scores.query_place(at.records, layout, rows, 1, RECORD_SIZE)
    if C.BY_KEY:  # every warp needs all of them, which they get through shared memory, in pairs
        pairs = place[:, None] + tl.arange(0, 2)[None, :]
        delta, shift = tl.split(tl.load(pairs, rows.live[:, None], 0.0))
        row_max, log2_sum = tl.split(tl.load(pairs + 2, rows.live[:, None], 0.0)) if EXACT else (delta, delta)
    else:
        delta, shift = tl.load(place, rows.live, 0.0), tl.load(place + 1, rows.live, 0.0)
        row_max, log2_sum = tl.load(place + 2, rows.live, 0.0), tl.load(place + 3, rows.live, 0.0)
    grad_out = products.load(at.grad_out, layout.q if C.GRAD_LIKE_Q else layout.grad_out, rows, C.V_DIM, C)
    return Queries(products.load(at.q, layout.q, rows, C.DIM, C), grad_out, Record(delta, shift, row_max, log2_sum))


@triton.jit
def load_keys(at: Pointers, layout: Layout, rows: Rows, C: tl.constexpr) -> Keys:
    v = products.load(at.v, layout.k if C.V_LIKE_K else layout.v, rows, C.V_DIM, C)
    return Keys(products.load(at.k, layout.k, rows, C.DIM, C), v)


@triton.jit
def _exact_weights(score: tl.tensor, record: Record, layout: Layout, C: tl.constexpr) -> tl.tensor:
    """A huge score may round otherwise here than in the forward pass, which found its row's maximum."""
    below_max = score - scores.by_query(record.row_max, C)
    if C.FP32:
        # A key that had all the weight led the rest by 24 powers of two, so a score within 12 of the maximum is its.
        rounding = tl.abs(record.row_max) * (2.0**-20 if C.RAW else 0.0)
        margin = tl.where(record.log2_sum == 0, 12 / layout.number.scale_log2 + rounding, 0.0)
        below_max = tl.where(below_max > -scores.by_query(margin, C), 0.0, below_max)
    elif not C.RAW:
        below_max = tl.minimum(below_max, 0.0, tl.PropagateNan.ALL)
    return tl.exp2(below_max * layout.number.scale_log2 - scores.by_query(record.log2_sum, C))


@triton.jit
def pair_gradients(
    queries: Queries,
    keys: Keys,
    bias: tl.tensor,
    at: Pointers,
    layout: Layout,
    tile: Tile,
    block: Block,
    TESTED: tl.constexpr,
    EXACT: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The weights after dropout, the logits' gradient, and that gradient before the softcap."""
    record = queries.record
    q_rows, k_rows = scores.sides(tile, block, C)
    raw = scores.dots(Operand(queries.q, at.q, layout.q, q_rows), Operand(keys.k, at.k, layout.k, k_rows), C.DIM, C)
    score, slope = scores.score(raw, bias, at, layout, tile, block, TESTED, C)
    if EXACT:
        weights = _exact_weights(score, record, layout, C)
    else:
        weights = tl.exp2(score * layout.number.scale_log2 + scores.by_query(record.shift, C))
    used, grad_weights = (
        weights,
        scores.dots(
            Operand(queries.grad_out, at.grad_out, layout.grad_out, q_rows),
            Operand(keys.v, at.v, layout.v, k_rows),
            C.V_DIM,
            C,
        ),
    )
    if at.seed is not None:
        factor = tl.where(scores.kept(at, layout, tile, block, C), layout.number.keep_scale, 0.0)
        used, grad_weights = weights * factor, grad_weights * factor
    if EXACT:
        cancels = (record.log2_sum == 0) & (record.shift != record.shift)
        grad_weights *= scores.by_query(tl.where(cancels, 0.0, 1.0), C)
    grad_logits = weights * (grad_weights - scores.by_query(record.delta, C))
    return used, grad_logits, grad_logits * slope if C.SOFTCAP else grad_logits


@triton.jit
def _add_to_dq(
    dq: tl.tuple,
    queries: Queries,
    at: Pointers,
    layout: Layout,
    tile: Tile,
    block: Block,
    TESTED: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    EXACT: tl.constexpr = TESTED or C.FP32
    keys, bias = load_keys(at, layout, block.rows, C), scores.load_bias(at, layout, tile, block, C)
    _, _, grad_scores = pair_gradients(queries, keys, bias, at, layout, tile, block, TESTED, EXACT, C)
    return products.add_weighted(dq, grad_scores, Operand(keys.k, at.k, layout.k, block.rows), C.DIM, C)


@triton.jit
def attnmask_bwd_dq(at: Pointers, layout: Layout, C: tl.constexpr) -> None:
    """The queries' records, and dq if it is wanted."""
    batch, group, first, split = walk.locate(tl.program_id(0), layout, C)
    tile = walk.open_tile(at, layout, batch, group, first, C)
    queries, delicate = prepare_queries(at, layout, operands.dead_or_alive(tile.rows), not C.FP32, C)
    store_records(queries.record, at, layout, tile.rows)
    if at.dq is not None:
        route = walk.find_route(at, layout, tile, split, C)
        void = False if C.FP32 else delicate
        plain, rest = (
            walk.Course(route.plain.stretches, tl.where(void, 0, route.plain.blocks)),
            walk.remaining(route, void),
        )
        dq = operands.zeros(C.BLOCK_M, C.DIM, C.SLICED)
        dq = walk.sweep(_add_to_dq, dq, queries, at, layout, tile, route, plain, False, C)
        if (C.FIELDS > TAG or not C.FP32) and rest.blocks > 0:
            dq = walk.sweep(_add_to_dq, operands.zeroed(dq, void), queries, at, layout, tile, route, rest, True, C)
        dq = operands.scaled(walk.without_dead(dq, tile, route), layout.number.scale)
        products.store(at.dq, layout.dq, walk.rows_again(layout, C), dq, C.DIM, C)


class KeySums(NamedTuple):
    dk: Any
    dv: Any
    dbias: Any


@triton.jit
def _add_to_dk_dv(
    sums: KeySums,
    keys: Keys,
    at: Pointers,
    layout: Layout,
    tile: Tile,
    block: Block,
    TESTED: tl.constexpr,
    C: tl.constexpr,
) -> KeySums:
    EXACT: tl.constexpr = TESTED or C.FP32
    dk, dv, dbias = sums
    queries, bias = load_queries(at, layout, block.rows, EXACT, C), scores.load_bias(at, layout, tile, block, C)
    weights, grad_logits, grad_scores = pair_gradients(queries, keys, bias, at, layout, tile, block, TESTED, EXACT, C)
    if at.dk is None:  # Triton 3.6 crashes as it pipelines a loop in which it has moved their cast
        weights = opaque(weights)
    if at.dv is not None:
        dv = products.add_weighted(
            dv, weights, Operand(queries.grad_out, at.grad_out, layout.grad_out, block.rows), C.V_DIM, C
        )
    if at.dk is not None:
        dk = products.add_weighted(dk, grad_scores, Operand(queries.q, at.q, layout.q, block.rows), C.DIM, C)
    if at.dbias is not None:
        dbias += tl.sum(grad_logits, 1)
    return KeySums(dk, dv, dbias)


@triton.jit
def _is_spoiled(sums: KeySums, at: Pointers) -> tl.tensor:
    """Whether the quick form has met a delicate query, whose NaN reaches every sum."""
    if at.dv is not None:
        total = tl.sum(tl.sum(sums.dv[-1], 1))
    elif at.dk is not None:
        total = tl.sum(tl.sum(sums.dk[-1], 1))
    else:
        total = tl.sum(sums.dbias)
    return total != total


@triton.jit
def attnmask_bwd_dkdv(at: Pointers, layout: Layout, C: tl.constexpr) -> None:
    """dk, dv and the gradient of a bias that all queries share, each summed over a group's heads on chip."""
    batch, group, first, split = walk.locate(tl.program_id(0), layout, C)
    tile = walk.open_tile(at, layout, batch, group, first, C)
    keys = load_keys(at, layout, operands.dead_or_alive(tile.rows), C)
    route = walk.find_route(at, layout, tile, split, C)
    sums = KeySums(
        operands.zeros(C.BLOCK_M, C.DIM, C.SLICED),
        operands.zeros(C.BLOCK_M, C.V_DIM, C.SLICED),
        tl.zeros([C.BLOCK_M], tl.float32),
    )
    sums = walk.sweep(_add_to_dk_dv, sums, keys, at, layout, tile, route, route.plain, False, C)
    void = False if C.FP32 else _is_spoiled(sums, at)
    rest = walk.remaining(route, void)
    if (C.FIELDS > TAG or not C.FP32) and rest.blocks > 0:
        sums = KeySums(operands.zeroed(sums.dk, void), operands.zeroed(sums.dv, void), tl.where(void, 0.0, sums.dbias))
        sums = walk.sweep(_add_to_dk_dv, sums, keys, at, layout, tile, route, rest, True, C)
    rows = walk.rows_again(layout, C)
    if at.dk is not None:
        dk = operands.scaled(walk.without_dead(sums.dk, tile, route), layout.number.scale)
        products.store(at.dk, layout.dk, rows, dk, C.DIM, C)
    if at.dv is not None:
        products.store(at.dv, layout.dv, rows, walk.without_dead(sums.dv, tile, route), C.V_DIM, C)
    if at.dbias is not None:
        offsets = (rows.batch * layout.size.groups + rows.head) * layout.size.kv_len + operands.tokens(rows)
        tl.store(at.dbias + offsets, tl.where(tile.rows.live, sums.dbias, 0.0), rows.exists)
