"""Reads the plan: which blocks of the streamed side a tile visits, and which pairs of a block it must test.

Queries and keys are planned alike, so this serves kernels that hold queries and kernels that hold keys. A block is
*plain* if its tokens are all live and the tile's own intervals decide every pair, and *tested* if not. Each kind has
its own loop, so that no load of a plain block waits on the plan. A *full* block has no hidden pair and takes no mask.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnmask.triton_kernels.arguments import Layout, Pointers
from attnmask.triton_kernels.constants import ALT, CELL_ALL, CELL_ANY, DEAD, HI, INF, LO, SOLID, TAG, WORD
from attnmask.triton_kernels.integers import clip, lowest_set, opaque
from attnmask.triton_kernels.operands import Rows, tokens, zeroed

# A tile's range is cut into this many stretches of whole blocks, each skipped, plain or tested: the bits of an int32.
STRETCHES = tl.constexpr(32)
_WARP = tl.constexpr(32)
_LANE_BITS = tl.constexpr(6)  # those of a column that tell which lane of an accumulator holds it
# What a tile's intervals are like. Solid ones that leave no gap hold no dead token, so that every block is plain.
_NOT_SOLID, _SOLID, _GAPLESS = map(tl.constexpr, range(3))


class Tile(NamedTuple):
    """The rows that stay put, with their intervals."""

    rows: Rows
    group: Any  # of query heads
    plan_row: Any
    last: Any  # token
    lo: Any
    hi: Any


class Survey(NamedTuple):
    """What a tile's intervals have in common, in rows of the other side."""

    start: Any  # their union
    end: Any
    full_start: Any  # their intersection
    full_end: Any
    kind: Any


class Course(NamedTuple):
    """The blocks of one loop."""

    stretches: Any  # as bits
    blocks: Any  # how many they hold


class Route(NamedTuple):
    """The blocks that a tile visits. It is found before the loops start, so that it competes for no registers."""

    survey: Survey
    first: Any  # the row of the first stretch
    end: Any
    stretch_rows: Any
    plain: Course
    tested: Course


class Block(NamedTuple):
    first: Any  # row
    rows: Rows
    starts_inside: Any  # all of the tile's intervals
    ends_inside: Any


@triton.constexpr_function
def rows_per_token(group: int, keys: bool) -> int:
    return 1 if keys else group


@triton.constexpr_function
def _most_tokens(rows: int, per_token: int) -> int:
    """That so many rows may touch, if they start at a multiple of their count."""
    return rows // per_token + (2 if rows % per_token else 0)


@triton.jit
def length(layout: Layout, KEYS: tl.constexpr) -> tl.tensor:
    return layout.size.kv_len if KEYS else layout.size.q_len


@triton.jit
def _field(
    at: Pointers, layout: Layout, plan_row: tl.tensor, FIELD: tl.constexpr, KEYS: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    return (at.keys if KEYS else at.queries) + (plan_row * C.FIELDS + FIELD) * length(layout, KEYS)


@triton.jit
def _place(group: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, KEYS: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """The head, siblings, first token and tokens' offsets of `COUNT` rows."""
    PER_TOKEN: tl.constexpr = rows_per_token(C.GROUP, KEYS)
    tl.assume(first >= 0)
    row = tl.arange(0, COUNT)
    if COUNT % PER_TOKEN != 0:  # otherwise a block starts on a whole token, and its siblings never change
        row += first % PER_TOKEN
    head = group // C.GROUPS_PER_KV_HEAD if KEYS else group * C.GROUP
    return head.to(tl.int64), row % PER_TOKEN, first // PER_TOKEN, row // PER_TOKEN


@triton.jit
def locate(program: tl.tensor, layout: Layout, C: tl.constexpr) -> tl.tuple:
    """This program's batch row, group of heads, first row and split.

    A head's tiles are neighbours in the grid, for the L2 cache, and those that a causal mask makes longest go first.
    """
    tiles = tl.cdiv(length(layout, C.BY_KEY) * rows_per_token(C.GROUP, C.BY_KEY), C.BLOCK_M)
    tile, rest = program // C.SLICES % tiles, program // C.SLICES // tiles
    if not C.BY_KEY:
        tile = tiles - 1 - tile
    group, rest = rest % layout.size.groups, rest // layout.size.groups
    split = rest // layout.size.batch if C.SPLIT else rest * 0
    return rest - split * layout.size.batch, group, tile * C.BLOCK_M, split


@triton.jit
def open_tile(
    at: Pointers, layout: Layout, batch: tl.tensor, group: tl.tensor, first: tl.tensor, C: tl.constexpr
) -> Tile:
    size, own_len = layout.size, length(layout, C.BY_KEY)
    head, sibling, first_token, offset = _place(group, first, C.BLOCK_M, C.BY_KEY, C)
    last = tl.minimum((first + C.BLOCK_M - 1) // rows_per_token(C.GROUP, C.BY_KEY), own_len - 1)
    exists = offset < own_len - first_token
    plan_row = (batch % size.plan_batch).to(tl.int64) * size.plan_heads + tl.minimum(group, size.plan_heads - 1)
    lo, hi, live = tl.zeros_like(offset), tl.where(exists, length(layout, not C.BY_KEY), 0), exists
    if C.FIELDS > 0:
        lo = tl.load(_field(at, layout, plan_row, LO, C.BY_KEY, C) + first_token + offset, exists, 0)
        hi = tl.load(_field(at, layout, plan_row, HI, C.BY_KEY, C) + first_token + offset, exists, 0)
        live = hi > 0
    rows = Rows(batch.to(tl.int64), head, sibling, first_token, offset, exists, live)
    return Tile(rows, group, plan_row, last, lo, hi)


@triton.jit
def _take_survey(at: Pointers, layout: Layout, tile: Tile, C: tl.constexpr) -> Survey:
    """Each warp reads all of the tile's intervals, a lane each, so that no reduction needs a barrier."""
    PER_TOKEN: tl.constexpr = rows_per_token(C.GROUP, not C.BY_KEY)
    other_len = length(layout, not C.BY_KEY)
    start, end, full_start, full_end, kind = (
        other_len * 0,
        other_len,
        other_len * 0,
        other_len,
        other_len * 0 + _GAPLESS,
    )
    if C.FIELDS > 0:
        los, his = (
            _field(at, layout, tile.plan_row, LO, C.BY_KEY, C),
            _field(at, layout, tile.plan_row, HI, C.BY_KEY, C),
        )
        start, end = other_len, start
        for first in tl.static_range(0, _most_tokens(C.BLOCK_M, rows_per_token(C.GROUP, C.BY_KEY)), _WARP):
            token = tl.minimum(tile.rows.first + first + tl.arange(0, _WARP), tile.last)
            lo, hi = tl.load(los + token), tl.load(his + token)
            start, end = tl.minimum(start, tl.where(hi > 0, lo, other_len)), tl.maximum(end, hi)
            full_start, full_end = tl.maximum(full_start, lo), tl.minimum(full_end, hi)
            if C.FIELDS > TAG:
                before = tl.maximum(token - 1, tile.rows.first)
                lo_before, hi_before = tl.load(los + before), tl.load(his + before)
                gap = (hi > 0) & ((hi_before <= 0) | (lo > hi_before) | (lo_before > hi))
                solid = tl.load(_field(at, layout, tile.plan_row, SOLID, C.BY_KEY, C) + token) != 0
                kind = tl.minimum(kind, tl.where(solid, tl.where(gap, _SOLID, _GAPLESS), _NOT_SOLID))
        # Clamped, so that not even a corrupt plan leads outside the tensors.
        start, end = tl.maximum(tl.min(start), 0), tl.minimum(tl.max(end), other_len)
        full_start, full_end = tl.max(full_start), tl.min(full_end)
        if C.FIELDS > TAG:
            kind = tl.min(kind)
    return Survey(start * PER_TOKEN, end * PER_TOKEN, full_start * PER_TOKEN, full_end * PER_TOKEN, kind)


@triton.jit
def is_full(at: Pointers, layout: Layout, tile: Tile, first: tl.tensor, end: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Whether the intervals alone show that every query of the tile sees all of these keys."""
    full = end <= layout.size.kv_len
    if C.FIELDS > 0:
        sees_all = (tile.lo <= first) & (end <= tile.hi)
        if C.FIELDS > TAG:
            sees_all &= _read(at, layout, tile, tile.rows, SOLID, False, C) != 0
        full = tl.min((sees_all | ~tile.rows.exists).to(tl.int32)) != 0
    return full


@triton.jit
def tested_block(
    at: Pointers, layout: Layout, tile: Tile, first: tl.tensor, full: tl.tensor, ROWS: tl.constexpr, C: tl.constexpr
) -> Block:
    KEYS: tl.constexpr = not C.BY_KEY
    head, sibling, first_token, offset = _place(tile.group, first, ROWS, KEYS, C)
    exists = offset < length(layout, KEYS) - first_token
    live = exists
    if C.FIELDS > 0:
        live = tl.load(_field(at, layout, tile.plan_row, HI, KEYS, C) + first_token + offset, exists, 0) > 0
    return Block(first, Rows(tile.rows.batch, head, sibling, first_token, offset, exists, live), full, full)


@triton.jit
def _plain_block(at: Pointers, tile: Tile, route: Route, first: tl.tensor, C: tl.constexpr) -> Block:
    KEYS: tl.constexpr = not C.BY_KEY
    head, sibling, first_token, offset = _place(tile.group, first, C.BLOCK_N, KEYS, C)
    live = tl.arange(0, C.BLOCK_N) < route.end - first
    if at.bias is not None and KEYS:  # `find_route` may have rounded the first block down
        live &= offset >= route.survey.start - first
    rows = Rows(tile.rows.batch, head, sibling, first_token, offset, live, live)
    return Block(first, rows, route.survey.full_start <= first, first <= route.survey.full_end - C.BLOCK_N)


@triton.jit
def hide(
    scores: tl.tensor, at: Pointers, layout: Layout, tile: Tile, block: Block, TESTED: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """Sets the scores of the pairs that the plan hides to `-inf`."""
    PER_TOKEN: tl.constexpr = rows_per_token(C.GROUP, not C.BY_KEY)
    if not (block.starts_inside & block.ends_inside):
        # A column is its lane's part plus a constant, which then needs no register.
        column = tl.arange(0, scores.shape[1])[None, :]
        first, column = block.first + (column & _LANE_BITS), column & ~_LANE_BITS
        lo, hi = (tile.lo * PER_TOKEN)[:, None] - first, (tile.hi * PER_TOKEN)[:, None] - first
        within = (column - lo).to(tl.uint32) < (hi - lo).to(tl.uint32)  # unsigned, so that it tests both ends
        if TESTED and at.cells is not None:
            scores = tl.where(_bits(at, layout, tile, block, C), scores, -INF)
        elif TESTED and C.FIELDS > TAG:
            match = _match(at, layout, tile, block, TAG, C)
            if C.FIELDS > ALT:
                match |= _match(at, layout, tile, block, ALT, C)
            scores = tl.where(within & match, scores, -INF)
        elif block.starts_inside:
            scores = tl.where(column < hi, scores, -INF)
        elif block.ends_inside:
            scores = tl.where(column >= lo, scores, -INF)
        else:
            scores = tl.where(within, scores, -INF)
    return scores


@triton.jit
def without_dead(parts: tl.tuple, tile: Tile, route: Route) -> tl.tuple:
    """Zeros in the tile's dead rows, which may have turned NaN."""
    if route.survey.full_end <= 0:
        parts = zeroed(parts, ~tile.rows.live[:, None])
    return parts


@triton.jit
def rows_again(layout: Layout, C: tl.constexpr) -> Rows:
    """The tile's rows, found anew after the loops: the compiler would hold their addresses in registers throughout.

    They are those of the results, which have a batch row for each split and a head for each group of query heads.
    """
    batch, group, first, split = locate(opaque(tl.program_id(0)), layout, C)
    head, sibling, first_token, offset = _place(group, first, C.BLOCK_M, C.BY_KEY, C)
    exists = offset < length(layout, C.BY_KEY) - first_token
    head = group.to(tl.int64) if C.BY_KEY else head
    return Rows((batch + split * layout.size.batch).to(tl.int64), head, sibling, first_token, offset, exists, exists)


@triton.jit
def _read(
    at: Pointers, layout: Layout, tile: Tile, rows: Rows, FIELD: tl.constexpr, KEYS: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    return tl.load(_field(at, layout, tile.plan_row, FIELD, KEYS, C) + rows.first + rows.offset, rows.exists, DEAD)


@triton.jit
def _match(at: Pointers, layout: Layout, tile: Tile, block: Block, FIELD: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    own = _read(at, layout, tile, tile.rows, FIELD, C.BY_KEY, C)
    return own[:, None] == _read(at, layout, tile, block.rows, FIELD, not C.BY_KEY, C)[None, :]


@triton.jit
def _bits(at: Pointers, layout: Layout, tile: Tile, block: Block, C: tl.constexpr) -> tl.tensor:
    PER_TOKEN: tl.constexpr = rows_per_token(C.GROUP, not C.BY_KEY)
    words = tl.cdiv(length(layout, not C.BY_KEY), WORD)
    own = (at.key_bits if C.BY_KEY else at.query_bits) + (
        tile.plan_row * length(layout, C.BY_KEY) + tokens(tile.rows)
    ) * words
    # Each row's bits are shifted into words that start at the block, where a column's bit is known when compiling.
    first_word, shift = block.rows.first // WORD, block.rows.first % WORD
    offset = block.rows.offset[None, :]
    word, left = tl.zeros([C.BLOCK_M, offset.shape[1]], tl.int32), tl.where(tile.rows.exists, words - first_word, 0)
    low = tl.load(own + first_word, left > 0, 0).to(tl.uint32).to(tl.uint64)
    for index in tl.static_range((_most_tokens(offset.shape[1], PER_TOKEN) + WORD - 1) // WORD):
        high = tl.load(own + first_word + index + 1, left > index + 1, 0).to(tl.uint32).to(tl.uint64)
        word = tl.where(offset // WORD == index, ((high << WORD | low) >> shift).to(tl.int32)[:, None], word)
        low = high
    return word & (1 << offset % WORD) != 0


@triton.jit
def _only_tag(at: Pointers, layout: Layout, tile: Tile, FIELD: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The tag that all live rows have, or one that no token has."""
    tags = _read(at, layout, tile, tile.rows, FIELD, C.BY_KEY, C)
    highest = tl.max(tags)
    return tl.where(tl.min(tl.where(tags == DEAD, highest, tags)) == highest, highest, DEAD - 1)


@triton.jit
def _classify(at: Pointers, layout: Layout, tile: Tile, route: Route, C: tl.constexpr) -> tl.tuple:
    """For each stretch: whether the tile visits it, and whether it must then be tested."""
    KEYS: tl.constexpr = not C.BY_KEY
    PER_TOKEN: tl.constexpr = rows_per_token(C.GROUP, KEYS)
    # A pass reads this many tokens of each stretch.
    WIDTH: tl.constexpr = min(triton.next_power_of_2(C.BLOCK_N // PER_TOKEN + 1) // 2 + (C.BLOCK_N < PER_TOKEN), 32)
    tag = _only_tag(at, layout, tile, TAG, C)
    alt = _only_tag(at, layout, tile, ALT, C) if C.FIELDS > ALT else tag
    first_row = route.first + tl.arange(0, STRETCHES) * route.stretch_rows
    first = tl.maximum(first_row, route.survey.start) // PER_TOKEN
    end = tl.cdiv(tl.minimum(first_row + route.stretch_rows, route.end), PER_TOKEN)
    # Bit 0: some row sees the token. Bit 1: intervals alone do not decide its pairs.
    findings = tl.zeros([STRETCHES, WIDTH], tl.int32)
    for offset in range(0, tl.cdiv(route.stretch_rows, PER_TOKEN) + (C.BLOCK_N % PER_TOKEN != 0), WIDTH):
        token = first[:, None] + offset + tl.arange(0, WIDTH)[None, :]
        inside = token < end[:, None]
        lo = tl.load(_field(at, layout, tile.plan_row, LO, KEYS, C) + token, inside, 0)
        hi = tl.load(_field(at, layout, tile.plan_row, HI, KEYS, C) + token, inside, 0)
        needed = (lo <= tile.last) & (hi > tile.rows.first)
        if at.cells is not None:
            key_words = tl.cdiv(layout.size.kv_len, WORD)
            cells = at.cells + tile.plan_row * tl.cdiv(layout.size.q_len, WORD) * key_words
            cells += (token // WORD).to(tl.int64) * (1 if KEYS else key_words)
            some, matched = tl.zeros_like(inside), inside
            for own in range(tile.rows.first // WORD, tile.last // WORD + 1):
                flags = tl.load(cells + tl.cast(own, tl.int64) * (key_words if KEYS else 1), needed, 0)
                some, matched = some | (flags & CELL_ANY != 0), matched & (flags & CELL_ALL != 0)
            needed &= some
        else:
            matched = tl.load(_field(at, layout, tile.plan_row, TAG, KEYS, C) + token, inside, DEAD) == tag
            if C.FIELDS > ALT:
                matched |= tl.load(_field(at, layout, tile.plan_row, ALT, KEYS, C) + token, inside, DEAD) == alt
            needed &= matched | (tl.minimum(tag, alt) < DEAD)
        decided = (hi > 0) & (matched | (route.survey.kind != _NOT_SOLID))
        findings |= needed.to(tl.int32) | tl.where(inside & ~decided, 2, 0)
    visited = tl.max(findings & 1, 1)
    return visited, visited & tl.max(findings, 1) >> 1


@triton.jit
def _course(chosen: tl.tensor, stretch_blocks: tl.tensor, blocks: tl.tensor) -> Course:
    index = tl.arange(0, STRETCHES)
    return Course(tl.sum(chosen << index), tl.sum(chosen * clip(blocks - index * stretch_blocks, 0, stretch_blocks)))


@triton.jit
def find_route(at: Pointers, layout: Layout, tile: Tile, split: tl.tensor, C: tl.constexpr) -> Route:
    survey = _take_survey(at, layout, tile, C)
    first, end = survey.start, survey.end
    if at.bias is not None and not C.BY_KEY:  # so that the bias loads in whole vectors
        first = first // layout.bias.unit * layout.bias.unit
    blocks = tl.cdiv(tl.maximum(end - first, 0), C.BLOCK_N)
    if C.SPLIT:  # of the tile's own range, so that a cache's filled part is shared out, not its capacity
        each = tl.cdiv(blocks, layout.size.splits)
        first, blocks = first + split * each * C.BLOCK_N, clip(blocks - split * each, 0, each)
        end = tl.minimum(end, first + blocks * C.BLOCK_N)
    none = blocks * 0
    route = Route(survey, first, end, blocks * C.BLOCK_N, Course(none + 1, blocks), Course(none, none))
    if C.FIELDS > TAG and survey.kind != _GAPLESS:
        stretch_blocks = tl.cdiv(blocks, STRETCHES)
        route = Route(survey, first, end, stretch_blocks * C.BLOCK_N, route.plain, route.tested)
        visited, tested = _classify(at, layout, tile, route, C)
        plain = _course(visited - tested, stretch_blocks, blocks)
        route = Route(survey, first, end, route.stretch_rows, plain, _course(tested, stretch_blocks, blocks))
    return route


@triton.jit
def remaining(route: Route, plain_too: tl.tensor) -> Course:
    """The tested blocks, and the plain ones too if their loop could not serve them."""
    stretches = route.tested.stretches | tl.where(plain_too, route.plain.stretches, 0)
    return Course(stretches, route.tested.blocks + tl.where(plain_too, route.plain.blocks, 0))


@triton.jit
def sweep(
    VISIT: tl.constexpr,
    state: tl.tuple,
    held: tl.tuple,
    at: Pointers,
    layout: Layout,
    tile: Tile,
    route: Route,
    course: Course,
    TESTED: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Folds `state = VISIT(state, held, at, layout, tile, block, TESTED, C)` over a course's blocks."""
    ROWS: tl.constexpr = C.TESTED_N if TESTED else C.BLOCK_N
    stretches, first, stretch_end = course.stretches, route.first, route.first
    if course.blocks > 0:  # if the loop itself may be skipped, ptxas serialises its products
        # The addresses of sliced products are too many to hold.
        for _ in tl.range(course.blocks * (C.BLOCK_N // ROWS), disable_licm=C.SLICED):
            if C.FIELDS > TAG and first == stretch_end:
                first = route.first + lowest_set(stretches) * route.stretch_rows
                stretches, stretch_end = stretches & (stretches - 1), first + route.stretch_rows
            if TESTED:
                block = tested_block(at, layout, tile, first, first < 0, ROWS, C)
            else:
                block = _plain_block(at, tile, route, first, C)
            state = VISIT(state, held, at, layout, tile, block, TESTED, C)
            first += ROWS
    return state
