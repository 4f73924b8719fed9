"""xformers' `memory_efficient_attention`, in `attention`'s terms."""

from typing import Any

import torch
from torch import Tensor

from attnmask.core.errors import require, require_tensor
from attnmask.core.library import unexpanded
from attnmask.functional import attention
from attnmask.mask import Mask
from attnmask.varlen import causal_from_top_left, offsets_with_gaps
from attnmask.xformers.meanings import Meaning, check_blocks, meaning_of


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0,
    scale: float | None = None,
    *,
    op: None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attention of `[B, L, H, D]`, of `[B, L, D]` for one head, or of `[B, L, groups, heads in a group, D]`.

    Args:
        attn_bias: One of the bias classes, a `Mask`, or a tensor to add to the scores. That has the query's axes
            without the length and head size, then `[Lq, Lk]`; any of them may be 1, and its strides are free.
        p: The probability of dropout.
        op: It names one of xformers' kernels, so it must be None.
        output_dtype: The result's dtype. If that is wider than the query's, the whole call runs in it.
    """
    if op is not None:
        raise ValueError(f"op={op!r} names a kernel of xformers. Leave it out, and attnmask chooses its own.")
    _check_ranks(query, key, value)
    meaning = Meaning() if isinstance(attn_bias, Mask) else meaning_of(attn_bias)
    bias = None if meaning.tensor is None else _bias_as_4d(meaning.tensor, query)
    q, k, v = (x.transpose(1, 2) for x in _as_4d(query, key, value))
    if output_dtype is not None and (dtype := torch.promote_types(q.dtype, output_dtype)) != q.dtype:
        q, k, v, bias = q.to(dtype), k.to(dtype), v.to(dtype), None if bias is None else bias.to(dtype)

    masking: dict[str, Any] = {}
    if isinstance(attn_bias, Mask):
        masking["mask"] = attn_bias
    elif hasattr(attn_bias, "q_seqinfo"):
        k, v, masking["mask"] = _plan_blocks(attn_bias, meaning, q, k, v)
    elif meaning.right is not None:
        masking = meaning.rules
    out = attention(q, k, v, bias=bias, scale=scale, dropout_p=p, **masking).transpose(1, 2).contiguous()
    out = out.view(*query.shape[:-1], value.shape[-1])
    return out if output_dtype is None else out.to(output_dtype)


def _check_ranks(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        require_tensor(name, x)
        if x.dim() != query.dim() or not 3 <= x.dim() <= 5:
            raise ValueError(
                "query, key and value must all be [batch, length, head size], [batch, length, heads, head size] or "
                f"[batch, length, groups, heads, head size], got {name} of shape {list(x.shape)}."
            )
        if x.dim() == 5 and (x.shape[2] != query.shape[2] or x.shape[3] not in (1, query.shape[3])):
            raise ValueError(f"{name} {list(x.shape)} must have the groups and heads of query {list(query.shape)}.")


def _as_4d(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if q.dim() == 3:
        return q[:, :, None], k[:, :, None], v[:, :, None]
    if q.dim() == 4:
        return q, k, v
    # A group's heads are one KV head, expanded. It is read as one, unless each copy needs a gradient of its own.
    if not (torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)):
        k, v = unexpanded(k, (3,)), unexpanded(v, (3,))
    if k.shape[3] != v.shape[3]:
        k, v = (x.expand(-1, -1, -1, q.shape[3], -1) for x in (k, v))
    return q.flatten(2, 3), k.flatten(2, 3), v.flatten(2, 3)


def _bias_as_4d(bias: Tensor, query: Tensor) -> Tensor:
    if bias.dim() != query.dim():
        axes = ("batch", "batch, heads", "batch, groups, heads")[query.dim() - 3]
        raise ValueError(f"For this query, attn_bias must be [{axes}, queries, keys], got shape {list(bias.shape)}.")
    if bias.dim() != 5:
        return bias if bias.dim() == 4 else bias[:, None]
    return (bias if bias.shape[1:3] == (1, 1) else bias.expand(-1, *query.shape[2:4], -1, -1)).flatten(1, 2)


def _plan_blocks(blocks: Any, meaning: Meaning, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Mask]:
    """The mask, and the keys and values that it is for."""
    if q.shape[0] != 1:
        raise ValueError(f"A {type(blocks).__name__} needs its sequences end to end in a batch of 1, got {q.shape[0]}.")
    q_len, kv_len, queries, keys = q.shape[2], k.shape[2], blocks.q_seqinfo, blocks.k_seqinfo
    check_blocks(blocks, q_len, kv_len)
    cu_q = queries.seqstart.to(q.device)
    cu_k = cu_q if keys is queries else keys.seqstart.to(q.device)
    if hasattr(keys, "seqlen"):
        filled = keys.seqlen.to(q.device)
        require((filled >= 0) & (filled <= keys.padding), "k_seqinfo.seqlen must lie between 0 and kv_padding.")
        cu_q, cu_k = offsets_with_gaps(cu_q, cu_k[:-1], cu_k[:-1] + filled)
    elif meaning.top_left and keys is not queries:
        return causal_from_top_left(k, v, cu_q, cu_k[:-1], cu_k[1:], q_len, meaning.left)
    return k, v, Mask.from_cu_seqlens(cu_q, cu_k, q_len, kv_len, window=(meaning.left, meaning.right))
