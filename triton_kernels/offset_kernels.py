"""Plans packed sequences from `cu_seqlens`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnmask.triton_kernels.integers import clip, count_up_to
from attnmask.triton_kernels.launch import Int64
from attnmask.triton_kernels.rule_kernels import BLOCK, write_tokens


class OffsetSide(NamedTuple):
    length: int
    before: Int64  # how far the window reaches back on the other side
    after: Int64


class OffsetPointers(NamedTuple):
    q_offsets: Any
    k_offsets: Any
    queries: Any
    keys: Any


class OffsetLayout(NamedTuple):
    of_queries: OffsetSide
    of_keys: OffsetSide
    offsets: int


@triton.jit
def _plan_sequences(
    fields: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    count: tl.tensor,
    side: OffsetSide,
    other_len: tl.tensor,
    FIELDS: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ends_at = count_up_to(own, count, token)
    inside = (ends_at > 0) & (ends_at < count)
    start = clip(tl.load(other + ends_at - 1, inside, 0).to(tl.int64), 0, other_len)
    end = clip(tl.load(other + ends_at, inside, 0).to(tl.int64), 0, other_len)
    across = token - tl.minimum(tl.load(own + ends_at, inside, 0), side.length) + end
    lo, hi = tl.maximum(start, across - side.before), tl.minimum(end, across + side.after + 1)
    write_tokens(fields, side.length, token, lo, hi, ends_at - 1, inside, token, FIELDS)


@triton.jit
def attnmask_plan_offsets(at: OffsetPointers, layout: OffsetLayout, FIELDS: tl.constexpr) -> None:
    queries, keys = layout.of_queries, layout.of_keys
    _plan_sequences(at.queries, at.q_offsets, at.k_offsets, layout.offsets, queries, keys.length, FIELDS)
    _plan_sequences(at.keys, at.k_offsets, at.q_offsets, layout.offsets, keys, queries.length, FIELDS)
