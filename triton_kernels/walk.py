"""Reads the plan: which steps of the streamed side a tile visits, and which pairs of a step it must test.

Queries and keys are planned alike, so this serves kernels that hold queries and kernels that hold keys. A step is
*plain* if its tokens are all live and the tile's own intervals decide every pair, and *tested* if not. Each kind has
its own loop, so that no load of a plain step waits on the plan.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnmask.triton_kernels.arguments import Layout, Pointers
from attnmask.triton_kernels.constants import ALT, CELL_ALL, CELL_ANY, DEAD, HI, LO, SOLID, TAG, WORD
from attnmask.triton_kernels.integers import clip, lowest_set
from attnmask.triton_kernels.operands import Rows

# A tile's range is cut into this many stretches of whole steps, each skipped, plain or tested: the bits of an int32.
STRETCHES = tl.constexpr(32)


class Tile(NamedTuple):
    """The rows that stay put, and what the plan says of each. The compiler drops what a kernel does not use."""

    rows: Rows
    pack: Any
    plan_row: Any
    lo: Any
    hi: Any
    tag: Any
    alt: Any
    solid: Any
    joined: Any  # whether its interval touches that of the token before


class Route(NamedTuple):
    """The steps that a tile takes. It is found before the loops start, so that it competes for no registers."""

    start: Any  # the union of the tile's intervals, in rows
    end: Any
    open_start: Any  # their intersection
    open_end: Any
    first: Any  # the row of the first stretch
    stretch: Any  # steps in each
    plain: Any  # the stretches of that kind as bits, and the steps in them
    tested: Any


class Step(NamedTuple):
    first: Any  # row
    rows: Rows
    tag: Any
    alt: Any
    open: Any  # whether every pair is allowed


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
def _place(pack: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, KEYS: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """The head, siblings and tokens of `COUNT` rows."""
    PER_TOKEN: tl.constexpr = rows_per_token(C.PACK, KEYS)
    row, first_token = tl.arange(0, COUNT), first // PER_TOKEN
    if COUNT % PER_TOKEN != 0:  # otherwise a step starts on a whole token, and its siblings never change
        row += first % PER_TOKEN
    head = pack // C.PACKS_PER_KV_HEAD if KEYS else pack * C.PACK
    return head.to(tl.int64), row % PER_TOKEN, first_token + row // PER_TOKEN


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
    split = rest // layout.size.batch if C.SPLIT else rest * 0
    return rest - split * layout.size.batch, pack, tile * C.OWN, split


@triton.jit
def open_tile(
    at: Pointers, layout: Layout, batch: tl.tensor, pack: tl.tensor, first: tl.tensor, C: tl.constexpr
) -> Tile:
    size = layout.size
    head, sibling, token = _place(pack, first, C.OWN, C.BY_KEY, C)
    exists = token < length(layout, C.BY_KEY)
    plan_row = (batch % size.plan_batch).to(tl.int64) * size.plan_heads + tl.minimum(pack, size.plan_heads - 1)

    lo, hi = tl.zeros_like(token), tl.where(exists, length(layout, not C.BY_KEY), 0)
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

    return Tile(
        Rows(batch.to(tl.int64), head, sibling, token, exists, live), pack, plan_row, lo, hi, tag, alt, solid, joined
    )


@triton.jit
def tested_step(at: Pointers, layout: Layout, tile: Tile, first: tl.tensor, C: tl.constexpr) -> Step:
    KEYS: tl.constexpr = not C.BY_KEY
    head, sibling, token = _place(tile.pack, first, C.STREAMED, KEYS, C)
    exists = token < length(layout, KEYS)
    live, tag = exists, token
    if C.FIELDS > TAG:
        tag = tl.load(_field(at, layout, tile.plan_row, TAG, KEYS, C) + token, exists, DEAD)
        live = exists & (tag != DEAD)
    elif C.FIELDS > 0:
        live = tl.load(_field(at, layout, tile.plan_row, HI, KEYS, C) + token, exists, 0) > 0
    alt = tag
    if C.FIELDS > ALT and not KEYS:
        alt = tl.load(_field(at, layout, tile.plan_row, ALT, KEYS, C) + token, exists, DEAD)
    return Step(first, Rows(tile.rows.batch, head, sibling, token, exists, live), tag, alt, first < 0)


@triton.jit
def _plain_step(at: Pointers, layout: Layout, tile: Tile, route: Route, first: tl.tensor, C: tl.constexpr) -> Step:
    KEYS: tl.constexpr = not C.BY_KEY
    head, sibling, token = _place(tile.pack, first, C.STREAMED, KEYS, C)
    live = tl.arange(0, C.STREAMED) < route.end - first
    if at.bias is not None and KEYS:  # `find_route` may have rounded the first step down
        live &= token >= route.start
    is_open = (route.open_start <= first) & (first + C.STREAMED <= route.open_end)
    return Step(first, Rows(tile.rows.batch, head, sibling, token, live, live), token, token, is_open)


@triton.jit
def hide(
    scores: tl.tensor, at: Pointers, layout: Layout, tile: Tile, step: Step, TESTED: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """Sets the scores of the pairs that the plan hides to `-inf`."""
    if not TESTED:
        if not step.open:
            scores = tl.where(_within_intervals(tile, step, C), scores, -float("inf"))
    elif at.cells is not None:
        scores = tl.where(_bits(at, layout, tile, step, C), scores, -float("inf"))
    else:
        allowed = _within_intervals(tile, step, C)
        if C.FIELDS > ALT:
            allowed &= (tile.tag[:, None] == step.tag[None, :]) | (tile.alt[:, None] == step.alt[None, :])
        elif C.FIELDS > TAG:
            allowed &= tile.tag[:, None] == step.tag[None, :]
        scores = tl.where(allowed, scores, -float("inf"))
    return scores


@triton.jit
def _within_intervals(tile: Tile, step: Step, C: tl.constexpr) -> tl.tensor:
    """Unsigned, a row before an interval lies far beyond it, so one comparison tests both ends."""
    PER_TOKEN: tl.constexpr = rows_per_token(C.PACK, not C.BY_KEY)
    into = (step.first - tile.lo * PER_TOKEN)[:, None] + tl.arange(0, C.STREAMED)[None, :]
    return into.to(tl.uint32) < ((tile.hi - tile.lo) * PER_TOKEN).to(tl.uint32)[:, None]


@triton.jit
def _bits(at: Pointers, layout: Layout, tile: Tile, step: Step, C: tl.constexpr) -> tl.tensor:
    PER_TOKEN: tl.constexpr = rows_per_token(C.PACK, not C.BY_KEY)
    words = tl.cdiv(length(layout, not C.BY_KEY), WORD)
    own = (at.key_bits if C.BY_KEY else at.query_bits) + (
        tile.plan_row * length(layout, C.BY_KEY) + tile.rows.token
    ) * words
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
def _classify(
    at: Pointers, layout: Layout, tile: Tile, rows: tl.tuple, steps: tl.tensor, solid: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """For each stretch of `steps` steps: whether the tile visits it, and whether it must then be tested."""
    KEYS: tl.constexpr = not C.BY_KEY
    first, start, end = rows
    own_first, own_last = tl.min(tile.rows.token), tl.max(tl.where(tile.rows.exists, tile.rows.token, 0))
    tag, alt = _only_tag(tile.tag, tile.rows.live), _only_tag(tile.alt, tile.rows.live)
    visited, tested = tl.zeros([STRETCHES], tl.int32), tl.zeros([STRETCHES], tl.int32)
    for step in range(steps):
        row = (first + (tl.arange(0, STRETCHES) * steps + step) * C.STREAMED)[:, None] + tl.arange(0, C.STREAMED)
        token = row // rows_per_token(C.PACK, KEYS)
        inside = (start <= row) & (row < end)
        lo = tl.load(_field(at, layout, tile.plan_row, LO, KEYS, C) + token, inside, 0)
        hi = tl.load(_field(at, layout, tile.plan_row, HI, KEYS, C) + token, inside, 0)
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
            matched = tl.load(_field(at, layout, tile.plan_row, TAG, KEYS, C) + token, inside, DEAD) == tag
            if C.FIELDS > ALT:
                matched |= tl.load(_field(at, layout, tile.plan_row, ALT, KEYS, C) + token, inside, DEAD) == alt
            needed &= matched | (tl.minimum(tag, alt) < DEAD)
        visited |= tl.max(needed.to(tl.int32), 1)
        tested |= tl.max((inside & ~((hi > lo) & (matched | solid))).to(tl.int32), 1)
    return visited, visited & tested


@triton.jit
def _as_course(chosen: tl.tensor, stretch: tl.tensor, steps: tl.tensor) -> tl.tuple:
    """The chosen stretches as bits, and the number of steps in them."""
    index = tl.arange(0, STRETCHES)
    return tl.sum(chosen << index), tl.sum(chosen * clip(steps - index * stretch, 0, stretch))


@triton.jit
def find_route(at: Pointers, layout: Layout, tile: Tile, split: tl.tensor, C: tl.constexpr) -> Route:
    PER_TOKEN: tl.constexpr = rows_per_token(C.PACK, not C.BY_KEY)
    other_len = length(layout, not C.BY_KEY)
    start, end = other_len * 0, other_len * PER_TOKEN
    open_start, open_end = start, end
    if C.FIELDS > 0:  # clamped, so that not even a corrupt plan leads outside the tensors
        start = tl.maximum(tl.min(tl.where(tile.rows.live, tile.lo, other_len)), 0) * PER_TOKEN
        end = tl.minimum(tl.max(tile.hi), other_len) * PER_TOKEN
        open_start = tl.max(tile.lo) * PER_TOKEN
        open_end = tl.min(tl.where(tile.rows.exists, tile.hi, other_len)) * PER_TOKEN
    first = start
    if at.bias is not None and not C.BY_KEY:  # so that the bias loads in whole vectors
        first = start // layout.bias.unit * layout.bias.unit
    steps = tl.cdiv(tl.maximum(end - first, 0), C.STREAMED)
    if C.SPLIT:  # of the tile's own range, so that a cache's filled part is shared out, not its capacity
        share = tl.cdiv(steps, layout.size.splits)
        first, steps = first + split * share * C.STREAMED, clip(steps - split * share, 0, share)
        end = tl.minimum(end, first + steps * C.STREAMED)
    stretch, plain, tested = steps, (steps * 0 + 1, steps), (steps * 0, steps * 0)
    if C.FIELDS > TAG:
        # Solid intervals that leave no gap between them hold no dead token, so that every step is plain.
        grade = tl.min(tl.where(tile.solid, 1 + tile.joined.to(tl.int32), 0))
        if grade < 2:
            stretch = tl.cdiv(steps, STRETCHES)
            visited, needs_test = _classify(at, layout, tile, (first, start, end), stretch, grade > 0, C)
            plain, tested = _as_course(visited - needs_test, stretch, steps), _as_course(needs_test, stretch, steps)
    return Route(start, end, open_start, open_end, first, stretch, plain, tested)


@triton.jit
def sweep(
    VISIT: tl.constexpr,
    state: tl.tuple,
    held: tl.tuple,
    at: Pointers,
    layout: Layout,
    tile: Tile,
    route: Route,
    C: tl.constexpr,
) -> tl.tuple:
    """Folds `state = VISIT(state, held, at, layout, tile, step, TESTED, C)` over the route's steps."""
    for TESTED in tl.static_range(2 if C.FIELDS > TAG else 1):
        stretches, steps = route.tested if TESTED else route.plain
        within = steps * 0
        for _ in range(steps):
            first = route.first + (lowest_set(stretches) * route.stretch + within) * C.STREAMED
            step = tested_step(at, layout, tile, first, C) if TESTED else _plain_step(at, layout, tile, route, first, C)
            state = VISIT(state, held, at, layout, tile, step, TESTED, C)
            within += 1
            if C.FIELDS > TAG:
                done = within == route.stretch
                stretches, within = tl.where(done, stretches & (stretches - 1), stretches), tl.where(done, 0, within)
    return state
