"""Random masks of the kinds that models have. Each takes `(batch, q_len, kv_len)` and returns `Mask`'s rules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Rules = dict[str, Any]
MaskMaker = Callable[[int, int, int], Rules]

PI0_WORDS, PI0_SUFFIX = 48, 51


def unmasked(batch: int, q_len: int, kv_len: int) -> Rules:
    return {}


def causal(batch: int, q_len: int, kv_len: int) -> Rules:
    return {"causal": True}


def packed(median: float, sigma: float = 0.9, causal: bool = True) -> MaskMaker:
    """Rows filled with documents of log-normal length. The row's end cuts the last one."""
    return partial(_packed, median, sigma, causal)


def _packed(median: float, sigma: float, causal: bool, batch: int, q_len: int, kv_len: int) -> Rules:
    lengths = (median * (sigma * torch.randn(batch, kv_len)).exp()).ceil().long()
    positions = torch.arange(kv_len).repeat(batch, 1)
    return {"segment_ids": 1 + torch.searchsorted(lengths.cumsum(1), positions, right=True), "causal": causal}


def pi0(batch: int, q_len: int, kv_len: int) -> Rules:
    """Images, 48 partly padded words, one state token and 50 actions."""
    j, state_at = torch.arange(kv_len), kv_len - PI0_SUFFIX
    words_end = state_at - PI0_WORDS + torch.randint(6, 24, (batch, 1))
    starts = (j == state_at) | (j == state_at + 1)
    present = (j < words_end) | (j >= state_at)
    return {"segment_ids": present.long(), "pad_id": 0, "block_starts": starts.repeat(batch, 1)}


def shifted_windows(batch: int, q_len: int, kv_len: int) -> Rules:
    """Swin's 8 x 8 shifted windows to an image. The regions of a border window are ids that are not contiguous."""
    side, per_side = round(kv_len**0.5), 8
    x = torch.arange(side * per_side)
    band = (x >= len(x) - side).long() + (x >= len(x) - side // 2).long()
    ids = (1 + 3 * band[:, None] + band).view(per_side, side, per_side, side).transpose(1, 2)
    return {"segment_ids": ids.reshape(per_side**2, kv_len)[torch.arange(batch) % per_side**2]}


def left_padded(batch: int, q_len: int, kv_len: int) -> Rules:
    """A batch in generation. The first row is full."""
    fewest = max(q_len if q_len < kv_len else 1, kv_len // 8)
    used = torch.randint(fewest, kv_len + 1, (batch, 1))
    used[0] = kv_len
    return {"segment_ids": (torch.arange(kv_len) >= kv_len - used).long(), "pad_id": 0, "causal": True}


def preallocated(batch: int, q_len: int, kv_len: int) -> Rules:
    """A cache with at most a quarter of its slots filled."""
    return {"kv_lengths": torch.randint(q_len, max(q_len, kv_len // 4) + 1, (batch,)), "causal": True}


def padded_text(slots: int | None = None) -> MaskMaker:
    """The first `slots` keys, or all, are text that is padded on the right. Any further keys are present."""
    return partial(_padded_text, slots)


def _padded_text(slots: int | None, batch: int, q_len: int, kv_len: int) -> Rules:
    j, slots = torch.arange(kv_len), min(slots or kv_len, kv_len)
    return {"key_mask": (j < torch.randint(max(1, slots // 4), max(2, slots), (batch, 1))) | (j >= slots)}


def shared_prefix(batch: int, q_len: int, kv_len: int) -> Rules:
    """A prompt and 8 continuations, in the proportions of 2,000 and 300 tokens."""
    continuations = torch.arange(1, 9).repeat_interleave(kv_len * 300 // 4400)
    branches = torch.nn.functional.pad(continuations, (kv_len - len(continuations), 0))
    return {"branch_ids": branches.repeat(batch, 1), "causal": True}
