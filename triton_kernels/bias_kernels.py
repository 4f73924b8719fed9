"""Kernels that keep one tile of a bias, and of its gradient, on chip while the batch rows that share it stream past."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnmask.triton_kernels import operands, scores, walk
from attnmask.triton_kernels.arguments import Layout, Pointers
from attnmask.triton_kernels.backward_kernels import load_keys, load_queries, load_recorded_queries, pair_gradients
from attnmask.triton_kernels.forward_kernels import absorb, empty_softmax, finish
from attnmask.triton_kernels.walk import Tile


class Share(NamedTuple):
    """A program's queries, and its run of the *members*: the (batch row, head) pairs that use the same bias."""

    slot: Any  # split, bias batch row and bias head, flattened
    batch: Any
    head: Any
    first_query: Any
    lane: Any
    first_member: Any
    end_member: Any


@triton.jit
def _find_share(layout: Layout, C: tl.constexpr) -> Share:
    size, sharing = layout.size, layout.sharing
    tiles = tl.cdiv(sharing.queries, C.OWN)
    lane, rest = tl.program_id(0) % sharing.lanes, tl.program_id(0) // sharing.lanes
    first_query, slot = sharing.first_query + rest % tiles * C.OWN, rest // tiles
    head, rest = slot % sharing.heads, slot // sharing.heads
    members = size.batch // sharing.batch * (size.heads // sharing.heads)
    each = tl.cdiv(members, size.splits)
    first = rest // sharing.batch * each
    return Share(slot, rest % sharing.batch, head, first_query, lane, first, tl.minimum(first + each, members))


@triton.jit
def _open_member(at: Pointers, layout: Layout, share: Share, member: tl.tensor, C: tl.constexpr) -> Tile:
    heads = layout.size.heads // layout.sharing.heads
    return walk.open_tile(at, layout, share.batch + member // heads, share.head + member % heads, share.first_query, C)


@triton.jit
def attend_windows(at: Pointers, layout: Layout, C: tl.constexpr) -> None:
    """The forward pass where one step holds all keys."""
    share = _find_share(layout, C)
    first = _open_member(at, layout, share, 0, C)
    bias = scores.load_bias(at, layout, first, walk.tested_step(at, layout, first, share.lane, C), C)
    for member in range(share.first_member, share.end_member):
        tile = _open_member(at, layout, share, member, C)
        step = walk.tested_step(at, layout, tile, share.lane, C)
        q = operands.load(at.q, layout.q, tile.rows, C.DIM)
        finish(absorb(empty_softmax(C), (q, bias), at, layout, tile, step, True, C), at, layout, tile.rows, C)


@triton.jit
def _reach(at: Pointers, layout: Layout, share: Share, C: tl.constexpr) -> tl.tuple:
    """The keys that any member's queries see, from a whole step on."""
    lo, hi = tl.full([C.OWN], layout.size.kv_len, tl.int32), tl.zeros([C.OWN], tl.int32)
    for member in range(share.first_member, share.end_member):
        tile = _open_member(at, layout, share, member, C)
        lo, hi = tl.where(tile.rows.live, tl.minimum(lo, tile.lo), lo), tl.maximum(hi, tile.hi)
    return tl.maximum(tl.min(lo), 0) // C.STREAMED * C.STREAMED, tl.minimum(tl.max(hi), layout.size.kv_len)


@triton.jit
def gradients_by_tile(at: Pointers, layout: Layout, C: tl.constexpr) -> None:
    """Adds into `dtable`, or fills the visited tiles of `dbias`, `[splits, batch, heads, queries, Lk]` by `Sharing`.

    Given dq, dk and dv, it is the whole backward pass. Where a gradient has several tiles as sources, they add into it.
    """
    ALL: tl.constexpr = at.dq is not None
    size, sharing = layout.size, layout.sharing
    share = _find_share(layout, C)
    start, end = (share.lane * 0, size.kv_len) if ALL else _reach(at, layout, share, C)
    first = _open_member(at, layout, share, 0, C)
    for first_key in range(start + share.lane * C.STREAMED, end, sharing.lanes * C.STREAMED):
        first_step = walk.tested_step(at, layout, first, first_key, C)
        held = scores.load_bias(at, layout, first, first_step, C)
        total = tl.zeros([C.OWN, C.STREAMED], tl.float32)
        for member in range(share.first_member, share.end_member):
            tile = _open_member(at, layout, share, member, C)
            step = walk.tested_step(at, layout, tile, first_key, C)
            queries = load_queries(at, layout, tile.rows, C) if ALL else load_recorded_queries(at, layout, tile.rows, C)
            keys = load_keys(at, layout, step.rows, C)
            bias = held if C.HOLD_BIAS else scores.load_bias(at, layout, tile, step, C)
            weights, grad_logits, grad_scores = pair_gradients(queries, keys, bias, at, layout, tile, step, True, C)
            total += grad_logits
            if ALL:
                grad_scores = grad_scores.to(at.q.dtype.element_ty)
                weights = weights.to(at.q.dtype.element_ty)
                dq = operands.add_weighted(operands.zeros(C.OWN, C.DIM), grad_scores, keys.k, C.PRECISION)
                dk = operands.zeros(C.STREAMED, C.DIM)
                dk = operands.add_weighted(dk, tl.trans(grad_scores), queries.q, C.PRECISION)
                dv = operands.zeros(C.STREAMED, C.V_DIM)
                dv = operands.add_weighted(dv, tl.trans(weights), queries.grad_out, C.PRECISION)
                dq, dk = operands.scaled(dq, layout.number.scale), operands.scaled(dk, layout.number.scale)
                operands.store(at.dq, layout.dq, tile.rows, dq, C.DIM, not C.ONE_KEY_TILE)
                operands.store(at.dk, layout.dk, step.rows, dk, C.DIM, not C.ONE_QUERY_TILE)
                operands.store(at.dv, layout.dv, step.rows, dv, C.V_DIM, not C.ONE_QUERY_TILE)

        row = first.rows.token - sharing.first_query
        inside = (row < sharing.queries)[:, None] & first_step.rows.exists[None, :]
        if at.dtable is not None:
            entry = scores.table_entries(at, layout, first.rows, first_step.rows, C)
            address = at.dtable + share.head.to(tl.int64) * layout.table.entries + entry
            tl.atomic_add(address, total, inside & (total != 0), sem="relaxed")
        else:
            offsets = (share.slot.to(tl.int64) * sharing.queries + row) * size.kv_len
            tl.store(at.dbias + offsets[:, None] + first_step.rows.token[None, :], total, inside)
