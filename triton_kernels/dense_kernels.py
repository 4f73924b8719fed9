"""Plans a dense mask: one pass packs it into bits, and each token's interval is then read off those."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnmask.triton_kernels.constants import ALT, CELL_ALL, CELL_ANY, HI, LO, TAG, WORD
from attnmask.triton_kernels.integers import highest_set, lowest_set
from attnmask.triton_kernels.launch import Strides
from attnmask.triton_kernels.operands import Rows, offsets, row_addresses
from attnmask.triton_kernels.rule_kernels import write_tokens

PACKED_WORDS = tl.constexpr(8)
TRACED_TOKENS, TRACED_WORDS = tl.constexpr(16), tl.constexpr(32)


class PackPointers(NamedTuple):
    pairs: Any
    queries: Any  # the plan of any further rules
    keys: Any
    query_bits: Any
    key_bits: Any
    cells: Any


class PackLayout(NamedTuple):
    pairs: Strides
    pair_batch: int
    heads: int
    q_len: int
    kv_len: int


@triton.jit
def attnmask_plan_bits(at: PackPointers, layout: PackLayout, FIELDS: tl.constexpr) -> None:
    """One word of queries by `PACKED_WORDS` words of keys, as `[query, word, bit]`."""
    q_len, kv_len = layout.q_len, layout.kv_len
    query_words, key_words = tl.cdiv(q_len, WORD), tl.cdiv(kv_len, WORD)
    across = tl.cdiv(key_words, PACKED_WORDS)
    word = tl.program_id(0) % across * PACKED_WORDS + tl.arange(0, PACKED_WORDS)
    query_word, row = tl.program_id(0) // across % query_words, (tl.program_id(0) // across // query_words).to(tl.int64)
    batch, bit = row // layout.heads, tl.arange(0, WORD)
    i, j = query_word * WORD + bit, word[:, None] * WORD + bit[None, :]
    is_query, is_key = i < q_len, j < kv_len // layout.pairs.unit * layout.pairs.unit

    place = Rows(batch % layout.pair_batch, row % layout.heads, i * 0, query_word * WORD, bit, is_query, is_query)
    rows = row_addresses(at.pairs, layout.pairs, place)
    columns = offsets(j, layout.pairs.column, layout.pairs)
    allowed = tl.load(rows[:, None, None] + columns[None], is_query[:, None, None] & is_key[None], 0) != 0
    if FIELDS > 0:
        queries, keys = at.queries + batch * FIELDS * q_len + i, at.keys + batch * FIELDS * kv_len + j
        allowed &= j[None] >= tl.load(queries + LO * q_len, is_query)[:, None, None]
        allowed &= j[None] < tl.load(queries + HI * q_len, is_query)[:, None, None]
        if FIELDS > TAG:
            tag = tl.load(keys + TAG * kv_len, is_key)[None]
            match = tl.load(queries + TAG * q_len, is_query)[:, None, None] == tag
            if FIELDS > ALT:
                match |= tl.load(queries + ALT * q_len, is_query)[:, None, None] == tag
            allowed &= match

    of_queries = tl.sum(allowed.to(tl.int32) << bit[None, None, :], 2)
    of_keys = tl.sum(allowed.to(tl.int32) << bit[:, None, None], 0)
    is_word = word < key_words
    query_bits = at.query_bits + (row * q_len + i)[:, None] * key_words + word[None, :]
    tl.store(query_bits, of_queries, is_query[:, None] & is_word[None, :])
    tl.store(at.key_bits + (row * kv_len + j) * query_words + query_word, of_keys, is_key)
    some, every = tl.max((of_keys != 0).to(tl.int32), 1), tl.min((of_keys == -1).to(tl.int32), 1)
    tl.store(
        at.cells + (row * query_words + query_word) * key_words + word, some * CELL_ANY + every * CELL_ALL, is_word
    )


class TracePointers(NamedTuple):
    bits: Any
    tokens: Any


class TraceLayout(NamedTuple):
    length: int
    words: int


@triton.jit
def attnmask_plan_intervals(at: TracePointers, layout: TraceLayout, FIELDS: tl.constexpr) -> None:
    """Each token's first and last partner, and whether its partners are one run."""
    blocks = tl.cdiv(layout.length, TRACED_TOKENS)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    token = tl.program_id(0) % blocks * TRACED_TOKENS + tl.arange(0, TRACED_TOKENS)
    rows = at.bits + ((row * layout.length + token) * layout.words)[:, None]
    hi = tl.zeros([TRACED_TOKENS, TRACED_WORDS], tl.int32)
    lo, runs = hi + layout.words * WORD, hi
    for first in range(0, layout.words, TRACED_WORDS):
        word = first + tl.arange(0, TRACED_WORDS)[None, :]
        inside = (token < layout.length)[:, None] & (word < layout.words)
        bits, before = tl.load(rows + word, inside, 0), tl.load(rows + word - 1, inside & (word > 0), 0)
        lo = tl.where(bits != 0, tl.minimum(lo, word * WORD + lowest_set(bits)), lo)
        hi = tl.where(bits != 0, word * WORD + highest_set(bits) + 1, hi)
        starts = bits & ~((bits << 1) | (before < 0).to(tl.int32))
        runs += (starts != 0).to(tl.int32) + ((starts & (starts - 1)) != 0).to(tl.int32)
    fields = at.tokens + row * FIELDS * layout.length
    write_tokens(
        fields, layout.length, token, tl.min(lo, 1), tl.max(hi, 1), token * 0, tl.sum(runs, 1) == 1, token, FIELDS
    )
