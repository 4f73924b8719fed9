"""A mask's checked rules, in the one form that the planners read."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnmask.core.plan import BRANCHED_FIELDS, INTERVAL_FIELDS, TAGGED_FIELDS

# The planners clamp positions to this distance from 0: beyond every token, and their sums still fit an int64.
FAR = 2**61
_SHORT_WINDOW = 1024


class Rules(NamedTuple):
    """The arguments of `torch.ops.attnmask._plan`, in order.

    Row `b` of the plan reads row `b % n` of each tensor.
    """

    segment_ids: Tensor | None
    q_segment_ids: Tensor | None
    key_mask: Tensor | None  # [batch, heads, Lk]
    block_starts: Tensor | None
    branch_ids: Tensor | None
    kv_lengths: Tensor | None
    q_offsets: Tensor | None
    batch: int
    q_len: int
    kv_len: int
    q_offset: int | None
    left: int | None
    right: int | None  # `causal` is a right bound of 0
    pad_id: int | None
    device: torch.device

    @property
    def heads(self) -> int:
        return 1 if self.key_mask is None else self.key_mask.shape[1]

    @property
    def fields(self) -> int:
        if self.branch_ids is not None:
            return BRANCHED_FIELDS
        return INTERVAL_FIELDS if self.segment_ids is None and self.key_mask is None else TAGGED_FIELDS

    @property
    def queries_among_keys(self) -> bool:
        """Whether a rule reads a query's id, block or branch at its position among the keys."""
        own_ids = self.segment_ids is not None and self.q_segment_ids is None
        return own_ids or self.block_starts is not None or self.branch_ids is not None

    @property
    def local(self) -> bool:
        """As `Call.local`."""
        return self.segment_ids is not None or (isinstance(self.left, int) and self.left <= _SHORT_WINDOW)

    @property
    def hide_any(self) -> bool:
        hiding = (self.segment_ids, self.key_mask, self.block_starts, self.kv_lengths, self.left, self.right)
        return any(rule is not None for rule in hiding)

    def new_plan(self) -> tuple[Tensor, Tensor]:
        rows = (self.batch, self.heads, self.fields)
        return (
            torch.empty(*rows, self.q_len, dtype=torch.int32, device=self.device),
            torch.empty(*rows, self.kv_len, dtype=torch.int32, device=self.device),
        )
