"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import math
from typing import Any

import torch
from torch import Tensor

from attnmask.core.call import hides_below
from attnmask.core.errors import key_length_error
from attnmask.core.library import unexpanded
from attnmask.functional import attention
from attnmask.mask import TORCH_FUNCTIONS, Mask
from attnmask.sdpa import nested


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | Mask | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's function of this name: `is_causal` is aligned top-left, and shapes broadcast from the right.

    `attn_mask` may also be a `Mask`. One difference: a row of a float mask that is wholly `finfo.min` gives zeros,
    where torch gives the mean of V.
    """
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None:
            raise ValueError("Nested tensors take no attn_mask, as in torch. Use is_causal, or attnmask.attention.")
        q, k, v, mask = nested.as_one_row(query, key, value, is_causal)
        return nested.like(query, scaled_dot_product_attention(q, k, v, mask, dropout_p, False, scale, enable_gqa))
    if isinstance(scale, Tensor) and not scale.requires_grad:  # torch reads it as a number
        scale = scale.item()
    rank = max(query.dim(), key.dim(), value.dim())
    if min(query.dim(), key.dim(), value.dim()) < 2:
        raise ValueError(
            f"query, key and value must be [..., length, head size], got {list(query.shape)}, {list(key.shape)} "
            f"and {list(value.shape)}."
        )
    q, k, v = (_with_rank(x, max(rank, 4)) for x in (query, key, value))
    heads, kv_heads = _head_counts(q.shape[-3], k.shape[-3], v.shape[-3], enable_gqa)
    batch = q.shape[:-3]
    if k.shape[:-3] != batch or v.shape[:-3] != batch:
        batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
    q, k, v = _as_4d(q, batch, heads), _as_4d(k, batch, kv_heads), _as_4d(v, batch, kv_heads)

    options: dict[str, Any] = {"causal": True, "q_offset": 0} if is_causal else {}
    if type(attn_mask).__name__ == "CausalBias":  # torch.nn.attention.bias: a rule that poses as a tensor
        options = _causal_bias_rules(attn_mask, q.shape[2], k.shape[2])
    elif isinstance(attn_mask, Mask):
        if is_causal:
            raise ValueError("A Mask is already planned, so is_causal cannot be added. Pass causal=True to Mask().")
        options = {"mask": _for_flattened_batch(attn_mask, batch)}
    elif attn_mask is not None:
        options |= _mask_options(attn_mask, batch, rank, k.shape[2])
    out = attention(q, k, v, scale=scale, dropout_p=dropout_p, **options)
    return out if rank == 4 else out.reshape((*batch, *out.shape[1:])[-rank:])


TORCH_FUNCTIONS[torch.nn.functional.scaled_dot_product_attention] = scaled_dot_product_attention


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.dim() == rank else x[(None,) * (rank - x.dim())]


def _head_counts(q_heads: int, k_heads: int, v_heads: int, enable_gqa: bool) -> tuple[int, int]:
    kv_heads = k_heads if k_heads == v_heads else math.lcm(k_heads, v_heads)
    heads = kv_heads if q_heads == 1 and not enable_gqa else q_heads
    if not enable_gqa and any(count != heads and count != 1 for count in (k_heads, v_heads)):
        raise ValueError(
            f"query has {q_heads} heads, key {k_heads} and value {v_heads}. To share heads, pass enable_gqa=True."
        )
    return heads, kv_heads


def _as_4d(x: Tensor, batch: torch.Size, heads: int) -> Tensor:
    if x.shape[-3] != heads and x.shape[-3] != 1:
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    if x.shape[:-3] != batch or x.shape[-3] != heads:
        x = x.expand(*batch, heads, -1, -1)
    return x if x.dim() == 4 else x.flatten(0, -4)


def _for_flattened_batch(mask: Mask, batch: torch.Size) -> Mask:
    """As a 4D tensor would, a mask's batch matches the last of several batch axes."""
    if len(batch) == 1 or mask.shape[0] == 1:
        return mask
    if mask.shape[0] != batch[-1]:
        raise ValueError(f"attn_mask has batch {mask.shape[0]}, which does not broadcast to the query's {list(batch)}.")
    return Mask.from_plan(mask.plan, repeat_batch=True)


def _causal_bias_rules(bias: Any, q_len: int, kv_len: int) -> dict[str, Any]:
    if (bias.seq_len_q, bias.seq_len_kv) != (q_len, kv_len):
        raise ValueError(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but there are {q_len} and {kv_len}."
        )
    return {"causal": True, "q_offset": 0 if bias.variant.name == "UPPER_LEFT" else None}


def _mask_options(attn_mask: Tensor, batch: torch.Size, rank: int, kv_len: int) -> dict[str, Any]:
    if attn_mask.dim() > rank or not (attn_mask.dtype == torch.bool or attn_mask.is_floating_point()):
        raise ValueError(
            f"attn_mask must be bool or float, with at most the query's {rank} axes, got {attn_mask.dtype} "
            f"{list(attn_mask.shape)}. For a 0/1 mask, use .bool()."
        )
    mask = _with_rank(attn_mask, len(batch) + 3)
    if mask.shape[-1] != kv_len and mask.shape[-1] != 1:
        raise key_length_error("attn_mask", mask.shape[-1], kv_len)
    if mask.dim() > 4:
        shared = all(size == 1 for size in mask.shape[:-3])
        mask = (mask if shared else mask.expand(*batch, -1, -1, -1)).flatten(0, -4)
    if mask.shape[-1] == 1:  # it hides whole queries, which a bias does in linear memory
        return {"bias": torch.where(mask, 0, -torch.inf).float() if mask.dtype == torch.bool else mask}
    if mask.dtype == torch.bool:
        return {"mask": mask}
    # Planning what the bias hides lets the kernels skip it.
    return {"mask": ~(unexpanded(mask.detach(), (0, 1, 2)) < hides_below(mask.dtype)), "bias": mask}
