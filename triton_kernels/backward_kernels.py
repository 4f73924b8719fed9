"""The backward pass with no atomics: one kernel holds queries and sums dq, the other holds keys and sums dk and dv."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnmask.triton_kernels import operands, scores, walk
from attnmask.triton_kernels.arguments import Layout, Pointers
from attnmask.triton_kernels.constants import INF, LOG2_SUM, ROW_MAX, STAT_ROWS
from attnmask.triton_kernels.launch import Strides
from attnmask.triton_kernels.operands import Rows
from attnmask.triton_kernels.walk import Step, Tile

# A query's ROW_MAX, LOG2_SUM, `spread` and delta lie side by side, so that one load a row fetches them.
RECORD_SIZE = tl.constexpr(4)


class Queries(NamedTuple):
    q: Any
    grad_out: Any
    top: Any
    log2_sum: Any
    spread: Any  # 0 where one key has all the weight, else 1: see `Gradients`
    delta: Any


class Keys(NamedTuple):
    k: Any
    v: Any


@triton.jit
def _records(at: Pointers, layout: Layout, rows: Rows) -> tl.tensor:
    return (at.records + scores.query_offsets(layout, rows) * RECORD_SIZE)[:, None] + tl.arange(0, RECORD_SIZE)[None, :]


@triton.jit
def load_queries(at: Pointers, layout: Layout, rows: Rows, C: tl.constexpr) -> Queries:
    """Finds delta, and leaves it in the queries' records."""
    grad_out = operands.load(at.grad_out, layout.grad_out, rows, C.V_DIM)
    out = operands.load(at.out, layout.out, rows, C.V_DIM)
    delta = tl.zeros(rows.token.shape, tl.float32)
    if at.residual is not None:
        residual = operands.load(at.residual, layout.residual, rows, C.V_DIM)
    for part in tl.static_range(len(out)):
        exact = out[part].to(tl.float32)
        if at.residual is not None:
            bits = exact.to(tl.int32, bitcast=True) + (residual[part].to(tl.int32) << C.RESIDUAL_SHIFT)
            exact = bits.to(tl.float32, bitcast=True)
        delta += tl.sum(exact * grad_out[part].to(tl.float32), 1)
    stats, q_len = at.stats + scores.query_offsets(layout, rows, STAT_ROWS), layout.size.q_len
    top, log2_sum = tl.load(stats + ROW_MAX * q_len, rows.live, 0.0), tl.load(stats + LOG2_SUM * q_len, rows.live, INF)
    spread = (log2_sum != 0).to(tl.float32)
    delta *= spread
    if at.grad_lse is not None:
        delta -= tl.load(at.grad_lse + scores.query_offsets(layout, rows), rows.exists, 0.0)
    delta = tl.where(log2_sum == INF, 0.0, delta)
    record = tl.join(tl.join(top, spread), tl.join(log2_sum, delta)).reshape(rows.token.shape[0], RECORD_SIZE)
    tl.store(_records(at, layout, rows), record, rows.exists[:, None])
    return Queries(operands.load(at.q, layout.q, rows, C.DIM), grad_out, top, log2_sum, spread, delta)


@triton.jit
def load_recorded_queries(at: Pointers, layout: Layout, rows: Rows, C: tl.constexpr) -> Queries:
    record = tl.load(_records(at, layout, rows), rows.live[:, None], 0.0)
    even, odd = tl.split(record.reshape(rows.token.shape[0], 2, 2))
    top, spread = tl.split(even)
    log2_sum, delta = tl.split(odd)
    grad_out = operands.load(at.grad_out, layout.grad_out, rows, C.V_DIM)
    return Queries(operands.load(at.q, layout.q, rows, C.DIM), grad_out, top, log2_sum, spread, delta)


@triton.jit
def load_keys(at: Pointers, layout: Layout, rows: Rows, C: tl.constexpr) -> Keys:
    return Keys(operands.load(at.k, layout.k, rows, C.DIM), operands.load(at.v, layout.v, rows, C.V_DIM))


@triton.jit
def pair_gradients(
    queries: Queries,
    keys: Keys,
    bias: tl.tensor,
    at: Pointers,
    layout: Layout,
    tile: Tile,
    step: Step,
    TESTED: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The weights after dropout, the logits' gradient, and that gradient before the softcap."""
    raw = scores.products(queries.q, keys.k, at, layout, tile, step, C)
    score, slope = scores.score(raw, bias, at, layout, tile, step, TESTED, C)
    lead = score - scores.by_query(queries.top, C)
    # A huge score may round otherwise than in the forward pass, but no weight can exceed the largest.
    if at.q.dtype.element_ty == tl.float32:  # and a key that had all the weight led the rest by 24 powers of two
        rounding = tl.abs(queries.top) * (2.0**-20 if C.RAW else 0.0)
        nearly_top = (queries.spread - 1) * (12 / layout.number.unit + rounding)
        lead = tl.where(lead > scores.by_query(nearly_top, C), 0.0, lead)
    elif not C.RAW:
        lead = tl.minimum(lead, 0.0, tl.PropagateNan.ALL)
    weights = tl.exp2(lead * layout.number.unit - scores.by_query(queries.log2_sum, C))
    used, grad_weights = weights, scores.products(queries.grad_out, keys.v, at, layout, tile, step, C, VALUES=True)
    if at.seed is not None:
        factor = tl.where(scores.kept(at, layout, tile, step, C), layout.number.keep_scale, 0.0)
        used, grad_weights = weights * factor, grad_weights * factor
    grad_logits = weights * (grad_weights * scores.by_query(queries.spread, C) - scores.by_query(queries.delta, C))
    return used, grad_logits, grad_logits * slope if C.SOFTCAP else grad_logits


@triton.jit
def _add_to_dq(
    dq: tl.tuple,
    queries: Queries,
    at: Pointers,
    layout: Layout,
    tile: Tile,
    step: Step,
    TESTED: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    keys, bias = load_keys(at, layout, step.rows, C), scores.load_bias(at, layout, tile, step, C)
    _, _, grad_scores = pair_gradients(queries, keys, bias, at, layout, tile, step, TESTED, C)
    return operands.add_weighted(dq, grad_scores, keys.k, C.PRECISION)


@triton.jit
def gradients_by_query(at: Pointers, layout: Layout, C: tl.constexpr) -> None:
    """delta, and dq if it is wanted."""
    batch, pack, first, split = walk.locate(layout, C)
    tile = walk.open_tile(at, layout, batch, pack, first, C)
    queries = load_queries(at, layout, operands.dead_or_alive(tile.rows), C)
    if at.dq is not None:
        route = walk.find_route(at, layout, tile, split, C)
        dq = walk.sweep(_add_to_dq, operands.zeros(C.OWN, C.DIM), queries, at, layout, tile, route, C)
        rows = operands.of_split(tile.rows, split, layout.size.batch)
        operands.store(at.dq, layout.dq, rows, operands.scaled_or_zero(dq, layout.number.scale, tile.rows.live), C.DIM)


@triton.jit
def _add_to_dk_dv(
    sums: tl.tuple,
    keys: Keys,
    at: Pointers,
    layout: Layout,
    tile: Tile,
    step: Step,
    TESTED: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    dk, dv, dbias = sums
    queries, bias = load_recorded_queries(at, layout, step.rows, C), scores.load_bias(at, layout, tile, step, C)
    weights, grad_logits, grad_scores = pair_gradients(queries, keys, bias, at, layout, tile, step, TESTED, C)
    if at.dv is not None:
        dv = operands.add_weighted(dv, weights, queries.grad_out, C.PRECISION)
    if at.dk is not None:
        dk = operands.add_weighted(dk, grad_scores, queries.q, C.PRECISION)
    if at.dbias is not None:
        dbias += tl.sum(grad_logits, 1)
    return dk, dv, dbias


@triton.jit
def gradients_by_key(at: Pointers, layout: Layout, C: tl.constexpr) -> None:
    """dk, dv and the gradient of a bias that all queries share, each summed over a pack's heads on chip."""
    batch, pack, first, split = walk.locate(layout, C)
    tile = walk.open_tile(at, layout, batch, pack, first, C)
    keys = load_keys(at, layout, operands.dead_or_alive(tile.rows), C)
    route = walk.find_route(at, layout, tile, split, C)
    sums = (operands.zeros(C.OWN, C.DIM), operands.zeros(C.OWN, C.V_DIM), tl.zeros([C.OWN], tl.float32))
    dk, dv, dbias = walk.sweep(_add_to_dk_dv, sums, keys, at, layout, tile, route, C)
    own = Rows(tile.rows.batch, pack.to(tl.int64), tile.rows.sibling, tile.rows.token, tile.rows.exists, tile.rows.live)
    rows = operands.of_split(own, split, layout.size.batch)
    if at.dk is not None:
        operands.store(at.dk, layout.dk, rows, operands.scaled_or_zero(dk, layout.number.scale, rows.live), C.DIM)
    if at.dv is not None:
        operands.store(at.dv, layout.dv, rows, dv, C.V_DIM)
    if at.dbias is not None:
        offsets = (rows.batch * layout.size.packs + rows.head) * layout.size.kv_len + rows.token
        tl.store(at.dbias + offsets, tl.where(rows.live, dbias, 0.0), rows.exists)


class Partials(NamedTuple):
    parts: Any  # fp32 [splits * batch, heads * group, length, dim]
    total: Any


class PartialsLayout(NamedTuple):
    parts: Strides
    total: Strides
    batch: int
    heads: int
    length: int
    splits: int
    group: int
    end: None = None  # as in `Layout`


class PartialsConfig(NamedTuple):
    ROWS: int
    DIM: int


@triton.jit
def add_partials(at: Partials, layout: PartialsLayout, C: tl.constexpr) -> None:
    """Sums a gradient's parts in a fixed order, into its own dtype and layout."""
    rows = operands.flat_rows(tl.program_id(0), layout.batch, layout.heads, layout.length, C.ROWS)
    total = operands.zeros(C.ROWS, C.DIM)
    for index in tl.range(layout.splits * layout.group, loop_unroll_factor=4):
        head = rows.head * layout.group + index % layout.group
        part = Rows(rows.batch, head, rows.sibling, rows.token, rows.exists, rows.exists)
        part = operands.of_split(part, index // layout.group, layout.batch)
        total = operands.added(total, operands.load(at.parts, layout.parts, part, C.DIM))
    operands.store(at.total, layout.total, rows, total, C.DIM)
