"""Reads the plan: which steps of the streamed side a tile visits, and which pairs of a step it must test.

Queries and keys are planned alike, so this serves kernels that hold queries and kernels that hold keys. A step is
*plain* if its tokens are all live and the tile's own intervals decide every pair, and *tested* if not. Each kind has
its own loop, so that no load of a plain step waits on the plan.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnmask.triton_kernels.arguments import Layout, Pointers
from attnmask.triton_kernels.integers import lowest_set
from attnmask.triton_kernels.constants import ALT, CELL_ALL, CELL_ANY, DEAD, HI, LO, SOLID, TAG, WORD
from attnmask.triton_kernels.operands import Rows

# Steps are classified this many at a time, into the bits of an int32.
CHUNK_STEPS = tl.constexpr(32)


class Tile(NamedTuple):
    """The rows that stay put, and what the plan says of each. The compiler drops what a kernel does not use."""

    rows: Rows
    pack: Any
    plan_row: Any
    lo: Any
    hi: Any
    tag: Any
    alt: Any
    start: Any  # the union of the intervals
    end: Any
    open_start: Any  # their intersection
    open_end: Any
    solid: Any  # whether all rows are
    smooth: Any  # whether, beyond that, their intervals leave no gap: every step is then plain


class Step(NamedTuple):
    first: Any  # row
    rows: Rows
    tag: Any
    alt: Any


@triton.constexpr_function
def rows_per_token(pack: int, keys: bool) -> int:
    return 1 if keys else pack


@triton.jit
def length(layout: Layout, KEYS: tl.constexpr) -> tl.tensor:
    return layout.size.kv_len if KEYS else layout.size.q_len


@triton.jit
def _field(
    at: Pointers, layout: Layout, plan_row: tl.tensor, FIELD: tl.constexpr, KEYS: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    return (at.keys if KEYS else at.queries) + (plan_row * C.FIELDS + FIELD) * length(layout, KEYS)


@triton.jit
def _head(layout: Layout, pack: tl.tensor, row: tl.tensor, KEYS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    if KEYS:
        head = pack // layout.size.packs_per_kv_head
    elif C.PACK == 1:
        head = pack
    else:
        head = pack * C.PACK + row % C.PACK
    return head.to(tl.int64)


@triton.jit
def locate(layout: Layout, C: tl.constexpr) -> tl.tuple:
    """This program's batch row, pack of heads, first row and split.

    A head's tiles are neighbours in the grid, for the L2 cache, and those that a causal mask makes longest go first.
    """
    tiles = tl.cdiv(length(layout, C.BY_KEY) * rows_per_token(C.PACK, C.BY_KEY), C.OWN)
    program = tl.program_id(0)
    tile, rest = program % tiles, program // tiles
    if not C.BY_KEY:
        tile = tiles - 1 - tile
    pack, rest = rest % layout.size.packs, rest // layout.size.packs
    return rest % layout.size.batch, pack, tile * C.OWN, rest // layout.size.batch


@triton.jit
def open_tile(
    at: Pointers, layout: Layout, batch: tl.tensor, pack: tl.tensor, first: tl.tensor, C: tl.constexpr
) -> Tile:
    size = layout.size
    row = first + tl.arange(0, C.OWN)
    token = row // rows_per_token(C.PACK, C.BY_KEY)
    exists = token < length(layout, C.BY_KEY)
    other_len = length(layout, not C.BY_KEY)
    plan_row = (batch % size.plan_batch).to(tl.int64) * size.plan_heads + pack % size.plan_heads

    lo, hi = tl.zeros_like(token), tl.where(exists, other_len, 0)
    if C.FIELDS > 0:
        los, his = _field(at, layout, plan_row, LO, C.BY_KEY, C), _field(at, layout, plan_row, HI, C.BY_KEY, C)
        lo, hi = tl.load(los + token, exists, 0), tl.load(his + token, exists, 0)
    live = hi > lo
    tag, solid, joined = tl.where(live, 0, DEAD), live, live
    if C.FIELDS > TAG:
        tag = tl.load(_field(at, layout, plan_row, TAG, C.BY_KEY, C) + token, exists, DEAD)
        solid = tl.load(_field(at, layout, plan_row, SOLID, C.BY_KEY, C) + token, exists, 1) != 0
        follows = exists & (token > first // rows_per_token(C.PACK, C.BY_KEY))
        lo_before, hi_before = tl.load(los + token - 1, follows, 0), tl.load(his + token - 1, follows, 0)
        joined = ~(follows & live) | ((hi_before > lo_before) & (lo <= hi_before) & (lo_before <= hi))
    alt = tag
    if C.FIELDS > ALT:
        alt = tl.load(_field(at, layout, plan_row, ALT, C.BY_KEY, C) + token, exists, DEAD)

    if C.FIELDS > 0:  # clamped, so that not even a corrupt plan leads outside the tensors
        start, end = tl.maximum(tl.min(tl.where(live, lo, other_len)), 0), tl.minimum(tl.max(hi), other_len)
        open_start, open_end = tl.max(lo), tl.min(tl.where(exists, hi, other_len))
    else:
        start, end, open_start, open_end = first * 0, other_len, first * 0, other_len
    grade = tl.min(tl.where(solid, 1 + joined.to(tl.int32), 0))
    rows = Rows(batch.to(tl.int64), _head(layout, pack, row, C.BY_KEY, C), token, exists, live)
    return Tile(rows, pack, plan_row, lo, hi, tag, alt, start, end, open_start, open_end, grade > 0, grade > 1)


@triton.jit
def open_step(at: Pointers, layout: Layout, tile: Tile, first: tl.tensor, TESTED: tl.constexpr, C: tl.constexpr) -> Step:
    KEYS: tl.constexpr = not C.BY_KEY
    row = first + tl.arange(0, C.STREAMED)
    token = row // rows_per_token(C.PACK, KEYS)
    exists = token < length(layout, KEYS)
    live, tag = exists, token
    if not TESTED:
        live = token < tile.end
        if at.bias is not None and KEYS:  # `sweep` may have rounded the start down
            live &= token >= tile.start
    elif C.FIELDS > TAG:
        tag = tl.load(_field(at, layout, tile.plan_row, TAG, KEYS, C) + token, exists, DEAD)
        live = exists & (tag != DEAD)
    elif C.FIELDS > 0:
        live = tl.load(_field(at, layout, tile.plan_row, HI, KEYS, C) + token, exists, 0) > 0
    alt = tag
    if TESTED and C.FIELDS > ALT and not KEYS:
        alt = tl.load(_field(at, layout, tile.plan_row, ALT, KEYS, C) + token, exists, DEAD)
    return Step(first, Rows(tile.rows.batch, _head(layout, tile.pack, row, KEYS, C), token, exists, live), tag, alt)


@triton.jit
def hide(
    scores: tl.tensor, at: Pointers, layout: Layout, tile: Tile, step: Step, TESTED: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """Sets the scores of the pairs that the plan hides to `-inf`."""
    PER_TOKEN: tl.constexpr = rows_per_token(C.PACK, not C.BY_KEY)
    if not TESTED:
        if (step.first < tile.open_start * PER_TOKEN) | (step.first + C.STREAMED > tile.open_end * PER_TOKEN):
            scores = tl.where(_within_intervals(tile, step), scores, -float("inf"))
    elif at.cells is not None:
        scores = tl.where(_bits(at, layout, tile, step, C), scores, -float("inf"))
    else:
        allowed = _within_intervals(tile, step)
        if C.FIELDS > ALT:
            allowed &= (tile.tag[:, None] == step.tag[None, :]) | (tile.alt[:, None] == step.alt[None, :])
        elif C.FIELDS > TAG:
            allowed &= tile.tag[:, None] == step.tag[None, :]
        scores = tl.where(allowed, scores, -float("inf"))
    return scores


@triton.jit
def _within_intervals(tile: Tile, step: Step) -> tl.tensor:
    token = step.rows.token[None, :]
    return (token >= tile.lo[:, None]) & (token < tile.hi[:, None])


@triton.jit
def _bits(at: Pointers, layout: Layout, tile: Tile, step: Step, C: tl.constexpr) -> tl.tensor:
    PER_TOKEN: tl.constexpr = rows_per_token(C.PACK, not C.BY_KEY)
    words = tl.cdiv(length(layout, not C.BY_KEY), WORD)
    own = (at.key_bits if C.BY_KEY else at.query_bits) + (tile.plan_row * length(layout, C.BY_KEY) + tile.rows.token) * words
    token = step.rows.token[None, :]
    word = tl.zeros([C.OWN, C.STREAMED], tl.int32)
    for later in tl.static_range((C.STREAMED // PER_TOKEN + WORD - 1) // WORD + 2 - (C.STREAMED % PER_TOKEN == 0)):
        index = step.first // (PER_TOKEN * WORD) + later
        loaded = tl.load(own + index, tl.where(tile.rows.exists, index, words) < words, 0)
        word = tl.where(token // WORD == index, loaded[:, None], word)
    return (word >> token % WORD) & 1 != 0


@triton.jit
def _only_tag(tags: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The tag that all live rows have, or one that no token has."""
    highest = tl.max(tags)
    return tl.where(tl.min(tl.where(live, tags, highest)) == highest, highest, DEAD - 1)


@triton.jit
def _classify(at: Pointers, layout: Layout, tile: Tile, first: tl.tensor, end: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Of the next `CHUNK_STEPS` steps: the plain ones as bits, their count, the tested ones, and their count."""
    KEYS: tl.constexpr = not C.BY_KEY
    steps = tl.arange(0, CHUNK_STEPS)
    row = first + steps[:, None] * C.STREAMED + tl.arange(0, C.STREAMED)[None, :]
    token = row // rows_per_token(C.PACK, KEYS)
    inside = (token >= tile.start) & (row < end)
    lo = tl.load(_field(at, layout, tile.plan_row, LO, KEYS, C) + token, inside, 0)
    hi = tl.load(_field(at, layout, tile.plan_row, HI, KEYS, C) + token, inside, 0)
    own_first, own_last = tl.min(tile.rows.token), tl.max(tl.where(tile.rows.exists, tile.rows.token, 0))
    needed = (lo <= own_last) & (hi > own_first)

    if at.cells is not None:
        key_words = tl.cdiv(layout.size.kv_len, WORD)
        cells = at.cells + tile.plan_row * tl.cdiv(layout.size.q_len, WORD) * key_words
        cells += (token // WORD).to(tl.int64) * (1 if KEYS else key_words)
        some, matched = tl.zeros_like(inside), inside
        for own in range(own_first // WORD, own_last // WORD + 1):
            flags = tl.load(cells + tl.cast(own, tl.int64) * (key_words if KEYS else 1), needed, 0)
            some, matched = some | (flags & CELL_ANY != 0), matched & (flags & CELL_ALL != 0)
        needed &= some
    else:
        tag = _only_tag(tile.tag, tile.rows.live)
        matched = tl.load(_field(at, layout, tile.plan_row, TAG, KEYS, C) + token, inside, DEAD) == tag
        mixed = tag < DEAD
        if C.FIELDS > ALT:
            alt = _only_tag(tile.alt, tile.rows.live)
            matched |= tl.load(_field(at, layout, tile.plan_row, ALT, KEYS, C) + token, inside, DEAD) == alt
            mixed |= alt < DEAD
        needed &= matched | mixed

    visited = tl.max(needed.to(tl.int32), 1)
    tested = visited & tl.max((inside & ~((hi > lo) & (matched | tile.solid))).to(tl.int32), 1)
    plain = visited - tested
    return tl.sum(plain << steps), tl.sum(plain), tl.sum(tested << steps), tl.sum(tested)


@triton.jit
def sweep(
    VISIT: tl.constexpr,
    state: tl.tuple,
    held: tl.tuple,
    at: Pointers,
    layout: Layout,
    tile: Tile,
    split: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Folds `state = VISIT(state, held, at, layout, tile, step, TESTED, C)` over the steps that hold an allowed pair."""
    PER_TOKEN: tl.constexpr = rows_per_token(C.PACK, not C.BY_KEY)
    start, end = tile.start * PER_TOKEN, tile.end * PER_TOKEN
    if at.bias is not None and not C.BY_KEY:  # so that the bias loads in whole vectors
        start = start // layout.bias.unit * layout.bias.unit
    if C.SPLIT:  # of the tile's own range, so that a cache's filled part is shared out, not its capacity
        share = tl.cdiv(tl.maximum(end - start, 0), layout.size.splits * C.STREAMED) * C.STREAMED
        start += split * share
        end = tl.minimum(end, start + share)

    if C.FIELDS <= TAG:
        for first in range(start, end, C.STREAMED):
            state = VISIT(state, held, at, layout, tile, open_step(at, layout, tile, first, False, C), False, C)
    else:
        chunk_rows = tl.where(tile.smooth, tl.maximum(end - start, 1), CHUNK_STEPS * C.STREAMED)
        for chunk in range(start, end, chunk_rows):
            # A signed -1 stays all ones however far it is shifted, so a smooth tile is one chunk of any length.
            chosen = (start * 0 - 1, tl.cdiv(end - start, C.STREAMED), start * 0, start * 0)
            if not tile.smooth:
                chosen = _classify(at, layout, tile, chunk, end, C)
            for TESTED in tl.static_range(2):
                remaining, index = chosen[2 * TESTED], start * 0
                for _ in range(chosen[2 * TESTED + 1]):
                    skipped = lowest_set(remaining)
                    step = open_step(at, layout, tile, chunk + (index + skipped) * C.STREAMED, TESTED == 1, C)
                    state = VISIT(state, held, at, layout, tile, step, TESTED == 1, C)
                    remaining, index = remaining >> skipped >> 1, index + skipped + 1
    return state
