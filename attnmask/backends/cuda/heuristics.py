"""Chooses tilings and how their work is dealt out, from sizes alone: the host never reads a mask's values."""

import functools
from typing import Literal, NamedTuple

from attnmask.core.gpu import GPU

UNBOUNDED = 2**31 - 1
NONE_NEAR = -1  # not even a dead query

# Intervals shorter than this suit small steps. It is also about where computing a query's scores a second time
# starts to cost more than zeroing, adding into and converting its row of an fp32 dq buffer.
SHORT_SPAN = 512
# Up to this many streamed tokens, local masks are taken to be short without a look on the device.
_SHORT_LENGTH = 2 * SHORT_SPAN
_SORTED_LENGTH = 2048  # below this, no tile is long enough to leave the GPU waiting at the end
# Splitting costs a launch and a pass over partial results. It takes a tile of this many steps to pay for that
# when half of the SMs would stand idle, and of this many when they would merely have room for more blocks.
_SPLIT_STEPS_IF_IDLE, _SPLIT_STEPS = 8, 32
_MIN_STEPS_PER_SPLIT = 2
_MAX_ONE_PASS_DIM = 128

Kind = Literal["few", "short_spans", "long_spans"]


class Tiling(NamedTuple):
    """As in csrc/api.h."""

    dim: int
    value_dim: int
    parts: int
    part_rows: int
    block_n: int
    blocks_per_sm: int
    few: bool
    short_spans: bool
    long_spans: bool


class Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    dim: int
    value_dim: int
    local: bool  # whether intervals may be much shorter than the row
    per_head: bool  # whether each head has its own mask


class Launch(NamedTuple):
    """The fields of csrc/api.h's `Launch` up to its scratch, and then what scratch it needs."""

    tiling: int
    pack: int
    splits: int
    section: int
    blocks: int
    min_span: int
    max_span: int
    draws_tickets: bool
    sorted_tiles: int


class _Work(NamedTuple):
    """A kernel's work, whichever side stays put."""

    sequences: int  # stationary (batch row, head) pairs
    length: int
    streamed: int
    passes: int  # how many heads stream past each tile
    group: int  # how many heads may share a tile, or any divisor of that
    streamed_bytes: int  # per sequence, counting what sequences share once
    max_splits: int


Table = tuple[tuple[int, ...], ...]


@functools.lru_cache(1024)
def by_query(table: Table, sizes: Sizes, gpu: GPU, max_splits: int) -> tuple[Launch, ...]:
    """The launches of the forward or the dq kernel. Of two, the device lets one work; neither then has splits."""
    group = sizes.heads // sizes.kv_heads
    streamed_bytes = sizes.kv_len * (sizes.dim + sizes.value_dim) * 2 // group
    sharing = 1 if sizes.per_head else group
    work = _Work(sizes.batch * sizes.heads, sizes.q_len, sizes.kv_len, 1, sharing, streamed_bytes, max_splits)
    return _launches(table, sizes, gpu, work)


@functools.lru_cache(1024)
def by_key(table: Table, sizes: Sizes, gpu: GPU, max_splits: int) -> tuple[Launch, ...]:
    """The launches of the dk and dv kernel. The splits' partial sums take no more room than an fp32 copy of q."""
    group = sizes.heads // sizes.kv_heads
    q_elements = group * sizes.q_len * sizes.dim
    max_splits = min(q_elements // (sizes.kv_len * (sizes.dim + sizes.value_dim)), max_splits)
    streamed_bytes = q_elements * (2 + 2 + 4)  # q, the output's gradient and the dq buffer
    work = _Work(sizes.batch * sizes.kv_heads, sizes.kv_len, sizes.q_len, group, 1, streamed_bytes, max_splits)
    return _launches(table, sizes, gpu, work)


def near_span(sizes: Sizes, key_splits: int) -> int:
    """The longest interval that the dq kernel takes; the dk and dv kernel adds longer ones into an fp32 buffer."""
    if sizes.kv_len <= SHORT_SPAN or max(sizes.dim, sizes.value_dim) > _MAX_ONE_PASS_DIM or key_splits > 1:
        return UNBOUNDED
    return SHORT_SPAN if sizes.local else NONE_NEAR  # with no documents or window, few queries would repay a launch


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _launches(table: Table, sizes: Sizes, gpu: GPU, work: _Work) -> tuple[Launch, ...]:
    few, short, long = (_launch(table, sizes, gpu, work, kind) for kind in ("few", "short_spans", "long_spans"))
    if not few.draws_tickets or work.length * few.pack <= Tiling._make(table[few.tiling]).part_rows:
        return (few,)
    if work.streamed <= (_SHORT_LENGTH if sizes.local else SHORT_SPAN):
        return (short,)
    if not sizes.local or short.tiling == long.tiling:
        return (long,)
    return short._replace(max_span=SHORT_SPAN, sorted_tiles=0), long._replace(min_span=SHORT_SPAN)


def _launch(table: Table, sizes: Sizes, gpu: GPU, work: _Work, kind: Kind) -> Launch:
    wide_enough = [
        (t.dim, t.value_dim, index)
        for index, t in enumerate(map(Tiling._make, table))
        if getattr(t, kind) and t.dim >= sizes.dim and t.value_dim >= sizes.value_dim
    ]
    index = min(wide_enough)[2]
    tiling = Tiling._make(table[index])

    def tiles_with(pack: int) -> int:
        return _ceil_div(work.length, tiling.parts * (tiling.part_rows // pack))

    packs = (n for n in range(1, min(work.group, tiling.part_rows) + 1) if work.group % n == 0)
    pack = min(packs, key=lambda n: (work.sequences // n * tiles_with(n), -n))
    units, tiles, room = work.sequences // pack, tiles_with(pack), gpu.sms * tiling.blocks_per_sm
    splits, steps = 1, _ceil_div(work.streamed, tiling.block_n)
    mostly_idle = 2 * units * tiles <= gpu.sms
    if kind == "few" and steps * work.passes >= (_SPLIT_STEPS_IF_IDLE if mostly_idle else _SPLIT_STEPS):
        splits = max(min(room // (units * tiles), steps // _MIN_STEPS_PER_SPLIT, work.max_splits), 1)
    items = units * tiles * splits
    # Each half of L2 may keep its own copy, and the stationary side passes through as well.
    section = min(max(gpu.l2_bytes // 3 // max(work.streamed_bytes * pack, 1), 1), units)
    sorts = sizes.local and items > room and work.streamed >= _SORTED_LENGTH and tiles > 1
    return Launch(index, pack, splits, section, min(items, room), 0, UNBOUNDED, items > room, tiles if sorts else 0)
