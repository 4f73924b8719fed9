"""Plans a mask's rules in two launches, with no sort.

Ids put tokens into *groups*: a key into one, a query into its segment's and, if it is on a branch, also that branch's.
The first kernel records where each group's keys and queries begin and end, in a hash table keyed by whole ids. The
second narrows what positions allow each token to its groups' extent on the other side.

A *member* numbers one such membership: first the keys, then the queries in their segments, then in their branches.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnmask.triton_kernels.constants import ALT, DEAD, FAR, HI, LO, SOLID, TAG
from attnmask.triton_kernels.integers import clip, count_up_to, mix
from attnmask.triton_kernels.launch import Int64

BLOCK, SCAN = tl.constexpr(128), tl.constexpr(32)
# A slot of the table: 1 + the member that claimed it, then an extent for its keys and one for its queries.
SLOT_SIZE, KEY_EXTENT, QUERY_EXTENT = tl.constexpr(8), tl.constexpr(1), tl.constexpr(4)
# An extent. The start counts back from the side's length, so that zeros mean empty and both ends grow by maxima.
FROM_END, END, RUNS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class RulePointers(NamedTuple):
    segment_ids: Any
    q_segment_ids: Any
    key_mask: Any
    blocks: Any  # the running count of `block_starts`, contiguous
    branch_ids: Any
    kv_lengths: Any
    q_offsets: Any
    table: Any  # zeros, [batch * heads, slots, SLOT_SIZE]
    queries: Any
    keys: Any


class RuleStrides(NamedTuple):
    rows: int
    row: Int64
    token: Int64


class RuleLayout(NamedTuple):
    segment_ids: RuleStrides | None
    q_segment_ids: RuleStrides | None
    key_mask: RuleStrides | None
    blocks: RuleStrides | None
    branch_ids: RuleStrides | None
    kv_lengths: RuleStrides | None
    q_offsets: RuleStrides | None
    key_mask_head: Int64
    heads: int
    q_len: int
    kv_len: int
    members: int
    slots: int  # a power of two
    q_offset: Int64
    left: Int64  # -1 is no bound
    right: Int64
    pad_id: Int64


class RuleConfig(NamedTuple):
    FIELDS: int
    AMONG_KEYS: bool
    Q_OFFSET: bool
    LEFT: bool
    PAD: bool


class Row(NamedTuple):
    index: Any
    batch: Any
    filled: Any
    offset: Any
    first: Any  # the ends of the first query's window
    last: Any


class Group(NamedTuple):
    valid: Any
    segment: Any
    branch: Any


@triton.jit
def _row_of(rule: tl.tensor, strides: RuleStrides, batch: tl.tensor) -> tl.tensor:
    return rule + (batch % strides.rows).to(tl.int64) * strides.row


@triton.jit
def _read(rule: tl.tensor, strides: RuleStrides, row: Row, token: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(_row_of(rule, strides, row.batch) + token.to(tl.int64) * strides.token, wanted, 0).to(tl.int64)


@triton.jit
def _open_row(at: RulePointers, layout: RuleLayout, index: tl.tensor, C: tl.constexpr) -> Row:
    batch, filled = index // layout.heads, layout.kv_len.to(tl.int64)
    if at.kv_lengths is not None:
        filled = tl.maximum(tl.load(_row_of(at.kv_lengths, layout.kv_lengths, batch)).to(tl.int64), 0)
    offset = layout.q_offset.to(tl.int64) if C.Q_OFFSET else filled - layout.q_len
    if at.q_offsets is not None:
        offset = tl.load(_row_of(at.q_offsets, layout.q_offsets, batch)).to(tl.int64)
    # In this order nothing overflows, whatever the offset and the bounds.
    left, right = layout.left.to(tl.int64), layout.right.to(tl.int64)
    first = tl.where(left < 0, -FAR, tl.minimum(tl.maximum(offset, left - FAR) - tl.maximum(left, 0), FAR))
    last = tl.where(right < 0, FAR, tl.maximum(tl.minimum(offset, FAR - right) + tl.maximum(right, 0), -FAR))
    return Row(index.to(tl.int64), batch, filled, clip(offset, -FAR, FAR), first, last)


@triton.jit
def _token_of(layout: RuleLayout, member: tl.tensor) -> tl.tensor:
    return tl.where(member < layout.kv_len, member, (member - layout.kv_len) % layout.q_len)


@triton.jit
def _group_of(
    at: RulePointers, layout: RuleLayout, row: Row, member: tl.tensor, wanted: tl.tensor, C: tl.constexpr
) -> Group:
    is_key, in_branch, token = member < layout.kv_len, member >= layout.kv_len + layout.q_len, _token_of(layout, member)
    position = tl.where(is_key, 0, row.offset) + token
    valid = wanted
    if C.AMONG_KEYS:
        valid &= (position >= 0) & (position < layout.kv_len)
    segment, branch = tl.zeros(member.shape, tl.int64), tl.zeros(member.shape, tl.int64)
    if at.q_segment_ids is not None:
        segment = _read(at.segment_ids, layout.segment_ids, row, token, valid & is_key)
        segment |= _read(at.q_segment_ids, layout.q_segment_ids, row, token, valid & ~is_key)
    elif at.segment_ids is not None:
        segment = _read(at.segment_ids, layout.segment_ids, row, position, valid)
    if at.branch_ids is not None:
        branch = _read(at.branch_ids, layout.branch_ids, row, position, valid & (is_key | in_branch))
        valid &= ~in_branch | (branch != 0)
    if at.key_mask is not None:
        of_head = at.key_mask + row.index % layout.heads * layout.key_mask_head
        valid &= ~is_key | (_read(of_head, layout.key_mask, row, token, wanted & is_key) != 0)
    if C.PAD:
        valid &= segment != layout.pad_id.to(tl.int64)
    return Group(valid, segment, branch)


@triton.jit
def _same(a: Group, b: Group) -> tl.tensor:
    return a.valid & b.valid & (a.segment == b.segment) & (a.branch == b.branch)


@triton.jit
def _find_slot(
    at: RulePointers,
    layout: RuleLayout,
    row: Row,
    member: tl.tensor,
    group: Group,
    wanted: tl.tensor,
    CLAIM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """The address of each wanted group's slot, by linear probing. The table is never more than half full."""
    table = at.table + row.index * layout.slots * SLOT_SIZE
    slot = mix(mix(group.segment.to(tl.int32)) + (group.segment >> 32).to(tl.int32))
    if at.branch_ids is not None:
        slot = mix(mix(slot + group.branch.to(tl.int32)) + (group.branch >> 32).to(tl.int32))
    slot &= layout.slots - 1
    pending = wanted
    while tl.max(pending.to(tl.int32)) > 0:
        if CLAIM:  # a swap takes no mask, so idle lanes try one that must fail, each somewhere else
            probed = tl.where(pending, slot, member & (layout.slots - 1)).to(tl.int64)
            owner = tl.atomic_cas(table + probed * SLOT_SIZE, tl.where(pending, 0, -1), member + 1, sem="relaxed")
        else:
            owner = tl.load(table + slot.to(tl.int64) * SLOT_SIZE, pending, 0)
        pending &= owner != 0
        pending &= ~_same(group, _group_of(at, layout, row, owner - 1, pending, C))
        slot = (slot + pending.to(tl.int32)) & (layout.slots - 1)
    return table + slot.to(tl.int64) * SLOT_SIZE


@triton.jit
def attnmask_plan_groups(at: RulePointers, layout: RuleLayout, C: tl.constexpr) -> None:
    """Only the two ends of a run of members touch the table."""
    blocks = tl.cdiv(layout.members, BLOCK)
    row = _open_row(at, layout, tl.program_id(0) // blocks, C)
    member = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    exists, token = member < layout.members, _token_of(layout, member)
    length = tl.where(member < layout.kv_len, layout.kv_len, layout.q_len)
    group = _group_of(at, layout, row, member, exists, C)
    opens = group.valid & ~_same(group, _group_of(at, layout, row, member - 1, exists & (token > 0), C))
    closes = group.valid & ~_same(group, _group_of(at, layout, row, member + 1, exists & (token + 1 < length), C))
    slot = _find_slot(at, layout, row, member, group, opens | closes, True, C)
    extent = slot + tl.where(member < layout.kv_len, KEY_EXTENT, QUERY_EXTENT)
    tl.atomic_max(extent + FROM_END, length - token, opens, sem="relaxed")
    tl.atomic_max(extent + END, token + 1, closes, sem="relaxed")
    tl.atomic_add(extent + RUNS, 1, opens, sem="relaxed")


@triton.jit
def _reach(
    at: RulePointers, layout: RuleLayout, row: Row, token: tl.tensor, KEYS: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """The interval of the other side that positions alone allow."""
    kv_len = layout.kv_len
    position = token.to(tl.int64) if KEYS else row.offset + token
    among_keys = (position >= 0) & (position < kv_len)
    if at.blocks is not None:
        blocks = _row_of(at.blocks, layout.blocks, row.batch)
        own = tl.load(blocks + position, among_keys, 0)
        block_edge = count_up_to(blocks, kv_len, own - 1 if KEYS else own)
    if KEYS:
        lo, hi = position - row.last, tl.where(position < row.filled, position - row.first + 1, 0)
        if at.blocks is not None:
            lo = tl.maximum(lo, block_edge - row.offset)
        if C.AMONG_KEYS:
            lo, hi = tl.maximum(lo, -row.offset), tl.minimum(hi, kv_len - row.offset)
        lo, hi = clip(lo, 0, layout.q_len), clip(hi, 0, layout.q_len)
    else:
        lo, hi = row.first + token, tl.minimum(row.last + token + 1, row.filled)
        if at.blocks is not None:
            hi = tl.minimum(hi, block_edge)
        if C.AMONG_KEYS:
            hi = tl.where(among_keys, hi, 0)
        lo, hi = clip(lo, 0, kv_len), clip(hi, 0, kv_len)
    return lo.to(tl.int32), hi.to(tl.int32)


@triton.jit
def _has_member_within(
    at: RulePointers,
    layout: RuleLayout,
    row: Row,
    group: Group,
    first_member: tl.tensor,
    lo: tl.tensor,
    hi: tl.tensor,
    guess: tl.tensor,
    wanted: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Looks inside a window whose ends both fall within a scattered group's extent. Mostly the guess settles it."""
    inside = wanted & (lo <= guess) & (guess < hi)
    found = _same(group, _group_of(at, layout, row, first_member + guess.to(tl.int32), inside, C))
    cursor, end = tl.min(tl.where(wanted & ~found, lo, 2**30)), tl.max(tl.where(wanted & ~found, hi, 0))
    while cursor < end:
        token = cursor + tl.arange(0, SCAN)
        other = _group_of(at, layout, row, first_member + token, token < end, C)
        match = other.valid[None, :] & (other.segment[None, :] == group.segment[:, None])
        match &= other.branch[None, :] == group.branch[:, None]
        match &= (lo[:, None] <= token[None, :]) & (token[None, :] < hi[:, None])
        found |= wanted & (tl.max(match.to(tl.int32), 1) > 0)
        cursor, end = cursor + SCAN, tl.max(tl.where(wanted & ~found, hi, 0))
    return found


@triton.jit
def _narrow(
    at: RulePointers,
    layout: RuleLayout,
    row: Row,
    member: tl.tensor,
    lo: tl.tensor,
    hi: tl.tensor,
    KEYS: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """One membership's interval, its tag (`DEAD` if the interval holds no partner), and whether it is solid."""
    group = _group_of(at, layout, row, member, lo < hi, C)
    slot = _find_slot(at, layout, row, member, group, group.valid, False, C)
    extent = slot + (QUERY_EXTENT if KEYS else KEY_EXTENT)
    start = (layout.q_len if KEYS else layout.kv_len) - tl.load(extent + FROM_END, group.valid, 0)
    end, solid = tl.load(extent + END, group.valid, 0), tl.load(extent + RUNS, group.valid, 0) == 1
    lo, hi = tl.maximum(lo, start), tl.minimum(hi, end)
    live = lo < hi
    if C.LEFT:  # with no left bound, an interval always includes one end of the extent
        unsure = live & ~solid & (lo > start) & (hi < end)
        token = _token_of(layout, member)
        if KEYS:
            guess, in_branch = token - row.offset, group.branch != 0
            found = _has_member_within(at, layout, row, group, layout.kv_len, lo, hi, guess, unsure & ~in_branch, C)
            if at.branch_ids is not None:
                first = layout.kv_len + layout.q_len
                found |= _has_member_within(at, layout, row, group, first, lo, hi, guess, unsure & in_branch, C)
        else:
            found = _has_member_within(at, layout, row, group, 0, lo, hi, token + row.offset, unsure, C)
        live &= ~unsure | found
    # The group's first key, unlike its slot, does not depend on which thread came first.
    return lo, hi, tl.where(live, layout.kv_len - tl.load(slot + KEY_EXTENT + FROM_END, live, 0), DEAD), solid


@triton.jit
def write_tokens(
    fields: tl.tensor,
    length: tl.tensor,
    token: tl.tensor,
    lo: tl.tensor,
    hi: tl.tensor,
    tag: tl.tensor,
    solid: tl.tensor,
    alt: tl.tensor,
    FIELDS: tl.constexpr,
) -> None:
    """Stores one row's records for some tokens; those with an empty interval become dead."""
    live, exists, address = lo < hi, token < length, fields + token
    tl.store(address + LO * length, tl.where(live, lo, 0), exists)
    tl.store(address + HI * length, tl.where(live, hi, 0), exists)
    if FIELDS > TAG:
        tl.store(address + TAG * length, tl.where(live, tag, DEAD), exists)
        tl.store(address + SOLID * length, (solid | ~live).to(tl.int32), exists)
    if FIELDS > ALT:
        tl.store(address + ALT * length, tl.where(live, alt, DEAD), exists)


@triton.jit
def _plan_block(
    at: RulePointers, layout: RuleLayout, row: Row, block: tl.tensor, KEYS: tl.constexpr, C: tl.constexpr
) -> None:
    length = layout.kv_len if KEYS else layout.q_len
    token = block * BLOCK + tl.arange(0, BLOCK)
    reach_lo, reach_hi = _reach(at, layout, row, token, KEYS, C)
    reach_hi = tl.where(token < length, reach_hi, 0)
    lo, hi, tag, solid, alt = reach_lo, reach_hi, token, token >= 0, token
    if C.FIELDS > TAG:
        member = token if KEYS else layout.kv_len + token
        lo, hi, tag, solid = _narrow(at, layout, row, member, reach_lo, reach_hi, KEYS, C)
        hi, alt = tl.where(tag == DEAD, 0, hi), tag
        if C.FIELDS > ALT and not KEYS:
            own_lo, own_hi, own_tag, own_solid = _narrow(at, layout, row, member + length, reach_lo, reach_hi, KEYS, C)
            both, only_own = (own_tag != DEAD) & (tag != DEAD), (own_tag != DEAD) & (tag == DEAD)
            lo = tl.where(only_own, own_lo, tl.where(both, tl.minimum(lo, own_lo), lo))
            hi = tl.where(own_tag != DEAD, tl.maximum(hi, own_hi), hi)
            alt, solid = tl.where(own_tag != DEAD, own_tag, tag), tl.where(only_own, own_solid, solid & ~both)
            tag = tl.where(only_own, own_tag, tag)
    fields = (at.keys if KEYS else at.queries) + row.index * C.FIELDS * length
    write_tokens(fields, length, token, lo, hi, tag, solid, alt, C.FIELDS)


@triton.jit
def attnmask_plan_tokens(at: RulePointers, layout: RuleLayout, C: tl.constexpr) -> None:
    query_blocks = tl.cdiv(layout.q_len, BLOCK)
    blocks = query_blocks + tl.cdiv(layout.kv_len, BLOCK)
    row, block = _open_row(at, layout, tl.program_id(0) // blocks, C), tl.program_id(0) % blocks
    if block < query_blocks:
        _plan_block(at, layout, row, block, False, C)
    else:
        _plan_block(at, layout, row, block - query_blocks, True, C)
