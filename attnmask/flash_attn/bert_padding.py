"""FlashAttention's helpers that take the padding out of a batch and put it back."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens of `[B, L, ...]` that either `[B, L]` mask marks. It reads their number on the host.

    Returns:
        The tokens, their places among `B * L`, `cu_seqlens`, the longest length, and `attention_mask`'s lengths.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    indices, lengths = kept.flatten().nonzero()[:, 0], kept.sum(1)
    cu_seqlens = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, cu_seqlens, int(lengths.max()), used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros as padding."""
    padded = hidden_states.new_zeros((batch * seqlen, *hidden_states.shape[1:]))
    return padded.index_copy_(0, indices, hidden_states).unflatten(0, (batch, seqlen))
