"""Attention within each of several sequences that lie end to end, as other libraries pass them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmask.bias import Bias
from attnmask.core.errors import require_tensor
from attnmask.functional import attention
from attnmask.mask import Mask
from attnmask.mask.keywords import Window


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    bias: Bias = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention within each of the sequences that `cu_seqlens_q` and `cu_seqlens_k`, `[sequences + 1]`, delimit.

    `causal` and `window` align each sequence's last query with its last key, and a window bound of -1 is none.
    Tokens outside every sequence give zeros. The other options are `attention`'s.

    Returns:
        `[Tq, Hq, Dv]`, and with `return_lse` also the LSE, `[Hq, Tq]`, of which `merge` takes the transpose.
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        require_tensor(name, x)
        if x.dim() != 3:
            raise ValueError(
                f"{name} must be [tokens, heads, head size], got shape {list(x.shape)}. For a batch, use attention."
            )
    if isinstance(window, (tuple, list)):
        window = [None if bound == -1 else bound for bound in window]
    mask = Mask.from_cu_seqlens(cu_seqlens_q, cu_seqlens_k, q.shape[0], k.shape[0], causal=causal, window=window)
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    options: dict[str, Any] = {"bias": bias, "scale": scale, "softcap": softcap, "sinks": sinks}
    options |= {"dropout_p": dropout_p, "backend": backend}
    if not return_lse:
        return attention(q, k, v, mask, **options).squeeze(0).transpose(0, 1)
    out, lse = attention(q, k, v, mask, return_lse=True, **options)
    return out.squeeze(0).transpose(0, 1), lse.squeeze(0)


def offsets_with_gaps(cu_seqlens_q: Tensor, k_starts: Tensor, k_ends: Tensor) -> tuple[Tensor, Tensor]:
    """`cu_seqlens` for sequences whose keys do not touch: each follows one of no queries, which holds unused keys."""
    return cu_seqlens_q.repeat_interleave(2)[:-1], pad(torch.stack([k_starts, k_ends], 1).flatten(), (1, 0))


def sequence_of_each(cu_seqlens: Tensor, token: Tensor) -> Tensor:
    """For one or more sequences. A token outside them all counts to the nearest."""
    return torch.searchsorted(cu_seqlens[1:-1].contiguous(), token, right=True)


def causal_from_top_left(
    k: Tensor, v: Tensor, cu_seqlens_q: Tensor, k_starts: Tensor, k_ends: Tensor, q_len: int, left: int | None = None
) -> tuple[Tensor, Tensor, Mask]:
    """Causality that aligns each sequence's first query with its first key, where `cu_seqlens` align the last.

    Returns a copy of `[1, H, Lk, D]` keys and values in which each lies at its query's place, and their mask.
    """
    token = torch.arange(q_len, device=k.device)
    sequence = sequence_of_each(cu_seqlens_q, token)
    key = k_starts[sequence] + token - cu_seqlens_q[sequence]
    inside = (cu_seqlens_q[0] <= token) & (token < cu_seqlens_q[-1])
    ids, exists = sequence.masked_fill(~inside, -1)[None], (key < k_ends[sequence])[None]
    if k.shape[2] == 0:
        k, v = (pad(x, (0, 0, 0, 1)) for x in (k, v))
    k, v = (x.index_select(2, key.clamp(0, x.shape[2] - 1)) for x in (k, v))
    return k, v, Mask(segment_ids=ids, pad_id=-1, key_mask=exists, causal=True, window=(left, None))
