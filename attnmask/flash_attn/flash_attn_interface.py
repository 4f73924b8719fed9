"""FlashAttention-2's signatures. Tensors are token-major, and k and v may have any divisor of q's heads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnmask.core.errors import require
from attnmask.flash_attn import cache
from attnmask.flash_attn.arguments import per_sequence, require_axes, unpack
from attnmask.flash_attn.translation import Options, attend_batch, attend_packed
from attnmask.mask.rules import check_cu_seqlens


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of `[B, Lq, Hq, D]` over `[B, Lk, Hkv, D]`. The last query is aligned with the last key.

    Args:
        window_size: How many keys a query sees before and after its own position. A negative number is no bound.
        softcap: Caps the scores with tanh, if it is above 0.
        alibi_slopes: `[Hq]` or `[B, Hq]`, which get no gradient. Each scales a bias of minus the distance.
        deterministic: Makes the gradients repeat bit for bit.
        return_attn_probs: Returns `(out, lse, an empty tensor)`, with an LSE of `[B, Hq, Lq]`. Not with dropout.
    """
    require_axes(("batch", "length", "heads", "head size"), q=q, k=k, v=v)
    options = Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    return _with_probs(attend_batch(q, k, v, options), options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with k and v stacked as `[B, Lk, 2, Hkv, D]`."""
    k, v = unpack("kv", kv, ("batch", "length"))
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with q, k and v stacked as `[B, L, 3, H, D]`."""
    q, k, v = unpack("qkv", qkv, ("batch", "length"))
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
) -> Any:
    """`flash_attn_func` within each sequence of packed `[tokens, H, D]`. The LSE is `[Hq, tokens]`.

    Args:
        cu_seqlens_q, cu_seqlens_k: `[B + 1]`, where each sequence starts, and the last one ends.
        max_seqlen_q, max_seqlen_k: They size FlashAttention's launch. Nothing here needs them.
        block_table: `[B, pages of a sequence]`. k and v are then `[pages, page size, Hkv, D]`, and are copied.
        seqused_k, leftpad_k: `[B]`. Of each sequence's keys, only those from `leftpad_k` to `seqused_k` are used.
    """
    require_axes(("tokens", "heads", "head size"), q=q)
    require_axes(("tokens", "heads", "head size") if block_table is None else cache.PAGED_AXES, k=k, v=v)
    check_cu_seqlens(cu_seqlens_q, cu_seqlens_k)
    options = Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    if block_table is None and seqused_k is None and leftpad_k is None:
        return _with_probs(attend_packed(q, k, v, cu_seqlens_q, cu_seqlens_k, options), options)

    batch, starts, room = cu_seqlens_q.shape[0] - 1, cu_seqlens_k[:-1], cu_seqlens_k.diff()
    used = room if seqused_k is None else per_sequence("seqused_k", seqused_k, batch, q.device)
    skipped = (
        0 if leftpad_k is None else per_sequence("leftpad_k", leftpad_k, batch, q.device).clamp(min=0).minimum(used)
    )
    if block_table is None:
        require((used >= 0) & (used <= room), "seqused_k must lie between 0 and each sequence's length.")
    else:
        pages = cache.used_pages("block_table", cache.check_block_table(block_table, batch, q.device), k, used)
        k, v = (cache.gather_pages(x, pages) for x in (k, v))
        starts = torch.arange(batch, device=q.device) * k.shape[1]
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    return _with_probs(attend_packed(q, k, v, cu_seqlens_q, (starts + skipped, starts + used), options), options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with k and v stacked as `[tokens, 2, Hkv, D]`."""
    k, v = unpack("kv", kv, ("tokens",))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with q, k and v stacked as `[tokens, 3, H, D]`."""
    q, k, v = unpack("qkv", qkv, ("tokens",))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches, in place, and attends over their filled part. It has no gradient.

    Args:
        k_cache, v_cache: `[rows, capacity, Hkv, D]`, or with `block_table` `[pages, page size, Hkv, D]`.
        k, v: `[B, new tokens, Hkv, D]`, which go into the slots from `cache_seqlens` on.
        rotary_cos, rotary_sin: `[positions, rotated size / 2]`. They rotate `k` by its slots, and `q` likewise if it
            is causal or has a window; otherwise every query is rotated as the first new key is.
        cache_seqlens: An int or `[B]`, the slots that were filled before the call. By default, all.
        cache_batch_idx: `[B]`, each sequence's row of the caches. Those rows are copied.
        cache_leftpad: `[B]`, each sequence's first slot.
        block_table: `[B, pages of a sequence]`, for any page size. Those pages are copied.
        rotary_interleaved: Whether neighbouring columns rotate together, or those half the rotated size apart.
        num_splits: It schedules FlashAttention's kernel. Here the backend chooses.
        return_softmax_lse: Returns `(out, lse)`, with an LSE of `[B, Hq, Lq]`.
    """
    require_axes(("batch", "length", "heads", "head size"), q=q)
    options = Options(0, softmax_scale, causal, window_size, softcap, alibi_slopes, False, return_softmax_lse)
    batch, device = q.shape[0], q.device
    with torch.no_grad():
        slots = cache.Cache.checked(k_cache, v_cache, q, cache_batch_idx, block_table)
        before = None if cache_seqlens is None else slots.lengths(cache_seqlens, k, q)
        first = None if cache_leftpad is None else per_sequence("cache_leftpad", cache_leftpad, batch, device)
        rotary = cache.Rotary.checked(rotary_cos, rotary_sin, rotary_interleaved, q)
        if k is None and v is None:
            if rotary is not None:
                raise ValueError("rotary_cos and rotary_sin need k and v, the new tokens that they rotate with q.")
            filled, slots = before, slots.up_to(before)
        elif k is None or v is None or before is None:
            raise ValueError("To append, pass k, v and cache_seqlens, which says where they go.")
        else:
            slots.check_new(k, v, batch)
            filled = before + k.shape[1]
            slots = slots.up_to(filled, before)
            if rotary is not None:
                q, k = rotary.rotate(q, before, advance=options.window != (None, None)), rotary.rotate(k, before)
            slots.write(k, v, before)
        out, lse = attend_batch(q, *slots.rows(batch), options, first, filled)
    return (out, lse) if return_softmax_lse else out


def _with_probs(results: tuple[Tensor, Any], options: Options) -> Any:
    out, lse = results
    return (out, lse, out.new_empty(0)) if options.return_lse else out
