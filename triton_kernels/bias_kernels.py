"""Kernels that keep one tile of a bias, and of its gradient, on chip while the batch rows that share it stream past."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnmask.triton_kernels import operands, products, scores, softmax, walk
from attnmask.triton_kernels.arguments import Layout, Pointers
from attnmask.triton_kernels.backward_kernels import (
    Keys,
    Queries,
    load_keys,
    load_queries,
    pair_gradients,
    prepare_queries,
    store_records,
)
from attnmask.triton_kernels.constants import INF
from attnmask.triton_kernels.forward_kernels import absorb
from attnmask.triton_kernels.products import Operand
from attnmask.triton_kernels.walk import Block, Tile


class Job(NamedTuple):
    """A program's queries, and its run of the *members*: the (batch row, head) pairs that use the same bias."""

    slot: Any  # split, bias batch row and bias head, flattened
    batch: Any
    head: Any
    first_query: Any
    lane: Any
    first_member: Any
    end_member: Any


@triton.jit
def _find_job(layout: Layout, C: tl.constexpr) -> Job:
    size, sharing = layout.size, layout.sharing
    tiles = tl.cdiv(sharing.queries, C.BLOCK_M)
    lane, rest = tl.program_id(0) % sharing.lanes, tl.program_id(0) // sharing.lanes
    first_query, slot = sharing.first_query + rest % tiles * C.BLOCK_M, rest // tiles
    head, rest = slot % sharing.heads, slot // sharing.heads
    members = size.batch // sharing.batch * (size.heads // sharing.heads)
    each = tl.cdiv(members, size.splits)
    first = rest // sharing.batch * each
    return Job(slot, rest % sharing.batch, head, first_query, lane, first, tl.minimum(first + each, members))


@triton.jit
def _open_member(
    at: Pointers, layout: Layout, job: Job, member: tl.tensor, first_key: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Its tile and block. A held bias hides the keys past the end, so a block may be full in spite of them."""
    heads, first_key = layout.size.heads // layout.sharing.heads, tl.cast(first_key, tl.int32)
    tile = walk.open_tile(at, layout, job.batch + member // heads, job.head + member % heads, job.first_query, C)
    end = tl.minimum(first_key + C.BLOCK_N, layout.size.kv_len) if C.HOLD_BIAS else first_key + C.BLOCK_N
    full = walk.is_full(at, layout, tile, first_key, end, C)
    return tile, walk.tested_block(at, layout, tile, first_key, full, C.BLOCK_N, C)


@triton.jit
def _held_bias(at: Pointers, layout: Layout, tile: Tile, block: Block, C: tl.constexpr) -> tl.tensor:
    exists = tile.rows.exists[:, None] & block.rows.exists[None, :]
    return tl.where(exists, scores.load_bias(at, layout, tile, block, C), -INF)


@triton.jit
def attnmask_fwd_windows(at: Pointers, layout: Layout, C: tl.constexpr) -> None:
    """The forward pass where one block holds all keys."""
    job = _find_job(layout, C)
    tile, block = _open_member(at, layout, job, 0, job.lane * 0, C)
    bias = _held_bias(at, layout, tile, block, C)
    for member in range(job.first_member, job.end_member):
        tile, block = _open_member(at, layout, job, member, job.lane * 0, C)
        q = products.load(at.q, layout.q, operands.dead_or_alive(tile.rows), C.DIM, C)
        state = absorb(softmax.empty(C), (q, bias), at, layout, tile, block, True, C)
        softmax.finish(state, 1.0, at, layout, tile.rows, C)


@triton.jit
def _keys_seen(at: Pointers, layout: Layout, job: Job, C: tl.constexpr) -> tl.tuple:
    """By any member's queries, from a whole block on."""
    start, end = job.lane * 0, layout.size.kv_len
    if C.FIELDS > 0:
        lo, hi = tl.full([C.BLOCK_M], end, tl.int32), tl.zeros([C.BLOCK_M], tl.int32)
        for member in range(job.first_member, job.end_member):
            tile, _ = _open_member(at, layout, job, member, start, C)
            lo, hi = tl.where(tile.rows.live, tl.minimum(lo, tile.lo), lo), tl.maximum(hi, tile.hi)
        start, end = tl.maximum(tl.min(lo), 0) // C.BLOCK_N * C.BLOCK_N, tl.minimum(tl.max(hi), end)
    return start, end


@triton.jit
def _store_qkv_gradients(
    queries: Queries,
    keys: Keys,
    weights: tl.tensor,
    grad_scores: tl.tensor,
    at: Pointers,
    layout: Layout,
    tile: Tile,
    block: Block,
    C: tl.constexpr,
) -> None:
    dq, dk = operands.zeros(C.BLOCK_M, C.DIM, False), operands.zeros(C.BLOCK_N, C.DIM, False)
    dv = operands.zeros(C.BLOCK_N, C.V_DIM, False)
    dq = products.add_weighted(dq, grad_scores, Operand(keys.k, at.k, layout.k, block.rows), C.DIM, C)
    dk = products.add_weighted(dk, grad_scores, Operand(queries.q, at.q, layout.q, tile.rows), C.DIM, C, True)
    dv = products.add_weighted(
        dv, weights, Operand(queries.grad_out, at.grad_out, layout.grad_out, tile.rows), C.V_DIM, C, True
    )
    operands.store(at.dq, layout.dq, tile.rows, operands.scaled(dq, layout.number.scale), C.DIM)
    operands.store(at.dk, layout.dk, block.rows, operands.scaled(dk, layout.number.scale), C.DIM)
    operands.store(at.dv, layout.dv, block.rows, dv, C.V_DIM)


@triton.jit
def attnmask_bwd_dbias(at: Pointers, layout: Layout, C: tl.constexpr) -> None:
    """Adds into `dtable`, or fills the visited tiles of `dbias`, `[splits, batch, heads, queries, Lk]` by `Sharing`.

    Given dq, dk and dv, it is the whole backward pass of windows that fit one tile and one block.
    """
    ALL: tl.constexpr = at.dq is not None
    size, sharing = layout.size, layout.sharing
    job = _find_job(layout, C)
    start, end = (job.lane * 0, size.kv_len) if ALL else _keys_seen(at, layout, job, C)
    # Hoisted out of this loop, the last store's addresses would fill the registers of the inner one.
    for first_key in tl.range(start + job.lane * C.BLOCK_N, end, sharing.lanes * C.BLOCK_N, disable_licm=True):
        first_tile, first_block = _open_member(at, layout, job, 0, first_key, C)
        held = _held_bias(at, layout, first_tile, first_block, C)
        total = tl.zeros([C.BLOCK_M, C.BLOCK_N], tl.float32)
        for member in range(job.first_member, job.end_member):
            tile, block = _open_member(at, layout, job, member, first_key, C)
            if ALL:
                queries, _ = prepare_queries(at, layout, tile.rows, False, C)
                if at.sinks is not None:  # their gradient needs delta
                    store_records(queries.record, at, layout, tile.rows)
            else:
                queries = load_queries(at, layout, tile.rows, True, C)
            keys = load_keys(at, layout, block.rows, C)
            bias = held if C.HOLD_BIAS else scores.load_bias(at, layout, tile, block, C)
            weights, grad_logits, grad_scores = pair_gradients(
                queries, keys, bias, at, layout, tile, block, True, True, C
            )
            total += grad_logits
            if ALL:
                _store_qkv_gradients(queries, keys, weights, grad_scores, at, layout, tile, block, C)

        first_row = job.first_query - sharing.first_query
        inside = (first_tile.rows.offset < sharing.queries - first_row)[:, None] & first_block.rows.exists[None, :]
        if at.dtable is not None:
            entry = scores.table_entries(at, layout, first_tile.rows, first_block.rows, C)
            address = at.dtable + job.head.to(tl.int64) * layout.table.entries + entry
            tl.atomic_add(address, total, inside & (total != 0), sem="relaxed")
        else:
            corner = at.dbias + (job.slot.to(tl.int64) * sharing.queries + first_row) * size.kv_len + first_key
            rows = corner + first_tile.rows.offset.to(tl.int64) * size.kv_len
            tl.store(rows[:, None] + first_block.rows.offset[None, :], total, inside)
