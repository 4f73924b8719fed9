"""Builds plans with sorts and binary searches. Each function fills the tensors that it is given last."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmask.core.library import tile_rows
from attnmask.core.plan import CELL_ALL, CELL_ANY, DEAD, WORD, Plan, allowed_pairs
from attnmask.core.rules import FAR, Rules

_NO_GROUP = -1
_PAIRS_PER_STEP = 2**24


class Span(NamedTuple):
    lo: Tensor
    hi: Tensor


def plan_rules(rules: Rules, queries: Tensor, keys: Tensor) -> None:
    def by_row(rule: Tensor) -> Tensor:
        """[batch, 1, tokens or 1], to broadcast over the heads."""
        rule = rule != 0 if rule.is_floating_point() else rule
        return tile_rows(rule.long(), rules.batch).reshape(rules.batch, 1, -1).contiguous()

    device, q_len, kv_len = queries.device, rules.q_len, rules.kv_len
    j = torch.arange(kv_len, device=device)
    filled = j.new_full((rules.batch, 1, 1), kv_len) if rules.kv_lengths is None else by_row(rules.kv_lengths)
    filled = filled.clamp_min(0)
    if rules.q_offsets is not None:
        offset = by_row(rules.q_offsets)
    else:
        offset = filled - q_len if rules.q_offset is None else torch.full_like(filled, rules.q_offset)
    # The ends of the first query's window, in an order that cannot overflow whatever the offset and the bounds.
    left, right = rules.left, rules.right
    first = torch.full_like(offset, -FAR) if left is None else (offset.clamp_min(left - FAR) - left).clamp_max(FAR)
    last = torch.full_like(offset, FAR) if right is None else (offset.clamp_max(FAR - right) + right).clamp_min(-FAR)
    offset, i = offset.clamp(-FAR, FAR), torch.arange(q_len, device=device)
    position = offset + i
    own_key = position.clamp(0, kv_len - 1)

    # What positions alone allow: each query's keys, and each key's queries.
    sees = Span(first + i, torch.minimum(last + i + 1, filled))
    seen_by = Span(j - last, (j - first + 1).where(j < filled, 0))
    if rules.block_starts is not None:
        block = (by_row(rules.block_starts) != 0).cumsum(-1)
        sees = sees._replace(hi=sees.hi.minimum(torch.searchsorted(block, block.gather(-1, own_key), right=True)))
        seen_by = seen_by._replace(lo=seen_by.lo.maximum(torch.searchsorted(block, block) - offset))
    if rules.queries_among_keys:
        sees = sees._replace(hi=sees.hi.where(position == own_key, 0))
        seen_by = Span(seen_by.lo.maximum(-offset), seen_by.hi.minimum(kv_len - offset))
    sees = Span(*(end.clamp(0, kv_len) for end in sees))
    seen_by = Span(*(end.clamp(0, q_len) for end in seen_by))
    if rules.fields == len(Span._fields):
        _write(queries, sees)
        _write(keys, seen_by)
        return

    # A key is in one group. A query is in its segment's, and also in its branch's where it has one.
    key_ids = j.new_zeros((rules.batch, 1, kv_len)) if rules.segment_ids is None else by_row(rules.segment_ids)
    query_ids = key_ids.gather(-1, own_key) if rules.q_segment_ids is None else by_row(rules.q_segment_ids)
    key_group, query_groups = _number(key_ids, [query_ids])
    if rules.branch_ids is not None:
        branch = by_row(rules.branch_ids)
        branch = (_number(branch, [])[0] + 1) * (branch != 0)
        own_branch, trunk = branch.gather(-1, own_key), query_groups[0] * (kv_len + 1)
        twig = (trunk + own_branch).where(own_branch != 0, _NO_GROUP)
        key_group, query_groups = _number(key_group * (kv_len + 1) + branch, [trunk, twig])
    if rules.pad_id is not None:
        key_group = key_group.masked_fill(key_ids == rules.pad_id, _NO_GROUP)
    if rules.key_mask is not None:
        key_group = key_group.where(tile_rows(rules.key_mask, rules.batch).bool(), _NO_GROUP)
    query_groups = [group.expand(-1, rules.heads, -1) for group in query_groups]
    write_members(queries, query_groups, [key_group], sees)
    write_members(keys, [key_group], query_groups, seen_by)


def _number(key_ids: Tensor, query_ids: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Renumbers ids to below Lk. An id that no key has becomes `_NO_GROUP`."""
    ordered = key_ids.sort().values

    def rank(ids: Tensor) -> Tensor:
        at = torch.searchsorted(ordered, ids).clamp_max(ordered.shape[-1] - 1)
        return at.where(ordered.gather(-1, at) == ids, _NO_GROUP)

    return rank(key_ids), [rank(ids) for ids in query_ids]


def write_members(tokens: Tensor, groups: list[Tensor], other_groups: list[Tensor], reach: Span) -> None:
    """Narrows each token's reach to the members of its groups on the other side."""
    other_len = other_groups[0].shape[-1]
    pitch, index = other_len + 1, torch.arange(other_len, device=tokens.device)
    members = torch.cat([group * pitch + index for group in other_groups], -1).sort().values
    los, his, counts = [], [], []
    for group in groups:
        first, last = (torch.searchsorted(members, (group * pitch + end).contiguous()) for end in reach)
        count = (last - first).clamp_min(0) * (group != _NO_GROUP)
        lo, hi = (members.gather(-1, at.clamp(0, members.shape[-1] - 1)) - group * pitch for at in (first, last - 1))
        los.append(lo.where(count > 0, other_len))
        his.append((hi + 1).where(count > 0, 0))
        counts.append(count)
    span = Span(los[0].minimum(los[-1]), his[0].maximum(his[-1]))
    tag, alt = groups[0].where(counts[0] > 0, groups[-1]), groups[-1].where(counts[-1] > 0, groups[0])
    _write(tokens, span, tag, sum(counts) == span.hi - span.lo, alt)


def _write(
    tokens: Tensor, span: Span, tag: Tensor | int = 0, solid: Tensor | bool = True, alt: Tensor | int = 0
) -> None:
    live = span.hi > span.lo
    fields = (span.lo * live, span.hi * live, torch.where(live, tag, DEAD), ~live | solid, torch.where(live, alt, DEAD))
    for field, values in zip(tokens.unbind(2), fields, strict=False):
        field.copy_(values)


def plan_offsets(q_offsets: Tensor, k_offsets: Tensor, left: int, right: int, queries: Tensor, keys: Tensor) -> None:
    cu_q, cu_k = q_offsets.long().clamp(0, queries.shape[3]), k_offsets.long().clamp(0, keys.shape[3])
    for tokens, own, other, before, after in ((queries, cu_q, cu_k, left, right), (keys, cu_k, cu_q, right, left)):
        token = torch.arange(tokens.shape[3], device=tokens.device)
        sequence = torch.searchsorted(own, token, right=True).clamp(1, len(own) - 1) - 1
        across = token - own[sequence + 1] + other[sequence + 1]
        hi = other[sequence + 1].minimum(across + after + 1) * ((own[0] <= token) & (token < own[-1]))
        _write(tokens, Span(other[sequence].maximum(across - before), hi), sequence)


def pack(pairs: Tensor, within: Plan | None, query_bits: Tensor, key_bits: Tensor, cells: Tensor) -> None:
    batch, heads, q_len, _ = query_bits.shape
    i, j = (torch.arange(length, device=pairs.device) for length in pairs.shape[2:])
    step = max(1, _PAIRS_PER_STEP // (batch * heads * len(j) * WORD))
    for word in range(0, key_bits.shape[3], step):
        rows, words = slice(word * WORD, (word + step) * WORD), slice(word, word + step)
        chunk = tile_rows(pairs[:, :, rows], batch)
        if within is not None:
            chunk = chunk & tile_rows(allowed_pairs(within, i[rows], j), batch)
        query_bits[:, :, rows], key_bits[..., words] = _words(chunk), _words(chunk.mT)
    by_cell = pad(query_bits, (0, 0, 0, -q_len % WORD)).unflatten(2, (-1, WORD))
    cells.copy_((by_cell != 0).any(3) * CELL_ANY + (by_cell == -1).all(3) * CELL_ALL)


def _words(flags: Tensor) -> Tensor:
    # Eight bools are the bytes of one int64, and this product gathers their low bits in its top byte.
    octets = pad(flags, (0, -flags.shape[-1] % WORD)).ne(0).contiguous().flatten().view(torch.int64)
    return (octets * 0x0102040810204080 >> 56).to(torch.uint8).view(torch.int32).view(*flags.shape[:-1], -1)


def trace(bits: Tensor, tokens: Tensor) -> None:
    """Reads each token's interval off its bits."""
    bit = torch.arange(WORD, dtype=torch.int32, device=bits.device)

    def first_set(words: Tensor, order: Tensor) -> Tensor:
        at = (words != 0).byte().argmax(-1, keepdim=True)
        return at[..., 0] * WORD + (words.gather(-1, at) >> order & 1).argmax(-1)

    lo = first_set(bits, bit)
    hi = (bits.shape[-1] * WORD - first_set(bits.flip(-1), bit.flip(0))) * (bits != 0).any(-1)
    run_starts = bits & ~(bits << 1 | (pad(bits, (1, 0))[..., :-1] < 0).int())
    one_run = ((run_starts != 0).sum(-1) == 1) & (run_starts & (run_starts - 1) == 0).all(-1)
    _write(tokens, Span(lo, hi), solid=one_run)
