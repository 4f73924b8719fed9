"""The plan: all that a kernel knows about a mask.

Queries and keys are described alike, as int32 `[batch, heads, fields, tokens]`, contiguous. Batch row `b` of a call
uses row `b % batch`, and `heads` is 1 or the number of query heads. The fields are:

LO, HI  The interval `[LO, HI)` of the other side that holds all of the token's partners. It is `[0, 0)` exactly when
        the token has none; such a token is *dead*, and its q, k, v or gradient may hold NaN.
TAG     Partners have equal tags, which are 0 or more. A dead token has `DEAD`.
SOLID   1 only if every token in the interval is a partner, so that tags and bits need no test. 1 for a dead token.
ALT     A second tag, for shared prefixes: equal ALTs make a match too. A key's ALT is its TAG.

A pair is allowed when one token lies in the other's interval (either side gives the same answer), their tags match,
and their bit, if there are bits, is set.

A plan stops after the last field that it needs. With only LO and HI, every token is solid, live tokens are
consecutive, and the intervals of neighbours touch, so no dead token lies among those that a tile visits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# A saved Mask holds this. Raise it when a field changes its meaning, and convert older plans in `Mask.__setstate__`.
PLAN_VERSION = 1

LO, HI, TAG, SOLID, ALT = range(5)
INTERVAL_FIELDS, TAGGED_FIELDS, BRANCHED_FIELDS = 2, 4, 5
DEAD = -1
DEAD_TOKEN = (0, 0, DEAD, 1, DEAD)

WORD = 32
CELL_ANY, CELL_ALL = 1, 2


class Plan(NamedTuple):
    """The last three tensors exist for dense masks only, where every live token's tag is 0."""

    queries: Tensor
    keys: Tensor
    # int32 [batch, heads, Lq, ceil(Lk / 32)]: bit `j % 32` of word `j // 32` allows key j. Spare bits are 0.
    query_bits: Tensor | None = None
    # The same pairs by key: int32 [batch, heads, Lk, ceil(Lq / 32)].
    key_bits: Tensor | None = None
    # int8 [batch, heads, ceil(Lq / 32), ceil(Lk / 32)]: CELL_ANY and CELL_ALL flags for each 32 x 32 pairs.
    cells: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        """Of the dense mask: `[batch, heads, Lq, Lk]`."""
        batch, heads, _, q_len = self.queries.shape
        return torch.Size((batch, heads, q_len, self.keys.shape[3]))


def word_count(tokens: int) -> int:
    return (tokens + WORD - 1) // WORD


def new_tokens(like: Tensor, batch: int, heads: int, length: int) -> Tensor:
    return like.new_empty((batch, heads, TAGGED_FIELDS, length), dtype=torch.int32)


def new_bits(pairs: Tensor, batch: int) -> tuple[Tensor, Tensor, Tensor]:
    """Unwritten `query_bits`, `key_bits` and `cells` for a dense mask."""
    _, heads, q_len, kv_len = pairs.shape
    return (
        pairs.new_empty((batch, heads, q_len, word_count(kv_len)), dtype=torch.int32),
        pairs.new_empty((batch, heads, kv_len, word_count(q_len)), dtype=torch.int32),
        pairs.new_empty((batch, heads, word_count(q_len), word_count(kv_len)), dtype=torch.int8),
    )


def allowed_pairs(plan: Plan, i: Tensor, j: Tensor) -> Tensor:
    """Bool `[batch, heads, len(i), len(j)]`: whether each query in `i` sees each key in `j`."""
    queries, keys = plan.queries.index_select(-1, i)[..., None], plan.keys.index_select(-1, j)[..., None, :]
    if plan.query_bits is not None:
        words = plan.query_bits.index_select(2, i).index_select(3, j // WORD)
        return (words >> (j % WORD).int() & 1).bool()
    position = j.to(torch.int32)
    allowed = (queries[:, :, LO] <= position) & (position < queries[:, :, HI])
    if queries.shape[2] > TAG:
        match = queries[:, :, TAG] == keys[:, :, TAG]
        allowed &= match | (queries[:, :, ALT] == keys[:, :, ALT]) if queries.shape[2] > ALT else match
    return allowed


def check_plan(tensors: list[Tensor], one_query: bool = False) -> None:
    """Refuses tensors whose shapes would lead a kernel outside them."""
    wanted: list[tuple[tuple[int, ...], torch.dtype]] = []
    if len(tensors) in (2, len(Plan._fields)) and all(tensor.dim() == 4 for tensor in tensors):
        (batch, heads, fields, q_len), kv_len = tensors[0].shape, tensors[1].shape[3]
        tails = [(fields, q_len), (fields, kv_len), (q_len, word_count(kv_len)), (kv_len, word_count(q_len))]
        if fields == TAGGED_FIELDS or (len(tensors) == 2 and fields in (INTERVAL_FIELDS, BRANCHED_FIELDS)):
            wanted = [((batch, heads, *tail), torch.int32) for tail in tails]
            wanted.append(((batch, heads, word_count(q_len), word_count(kv_len)), torch.int8))
        if one_query and (q_len != 1 or len(tensors) != 2):
            wanted = []
    found = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
    if not wanted or found != wanted[: len(found)] or any(tensor.device != tensors[0].device for tensor in tensors):
        raise ValueError(f"plan must be the `plan` attribute of one Mask, got {found}.")
