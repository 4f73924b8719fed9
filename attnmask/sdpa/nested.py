"""Nested tensors of `[batch, heads, ragged length, head size]`, or with no heads, as one row of packed sequences."""

import itertools
from typing import Any

import torch
from torch import Tensor

from attnmask.mask import Mask
from attnmask.varlen import causal_from_top_left, offsets_with_gaps, sequence_of_each


def as_one_row(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> tuple[Tensor, Tensor, Tensor, Mask]:
    """`[1, heads, tokens, head size]` for each, and the mask that keeps the sequences apart."""
    _check(query, key, value)
    (q, cu_q, q_lengths), (k, cu_k, kv_lengths), (v, _, _) = (_packed(x) for x in (query, key, value))
    q_len, kv_len = q.shape[2], k.shape[2]
    if q_lengths is not None:  # what lies between the sequences may be NaN
        q = q.where(_filled(cu_q, q_lengths, q_len), 0)
    k_ends = cu_k[1:] if kv_lengths is None else cu_k[:-1] + kv_lengths
    same_lengths = query.layout == torch.jagged and query.shape[-2] == key.shape[-2] and kv_lengths is None
    if is_causal and not same_lengths:
        return q, *causal_from_top_left(k, v, cu_q, cu_k[:-1], k_ends, q_len)
    if kv_lengths is not None:
        cu_q, cu_k = offsets_with_gaps(cu_q, cu_k[:-1], k_ends)
    return q, k, v, Mask.from_cu_seqlens(cu_q, cu_k, q_len, kv_len, causal=is_causal)


def like(query: Any, row: Tensor) -> Tensor:
    """A row of results, nested as the query is."""
    values = row.squeeze(0) if query.dim() == 4 else row.squeeze(0).squeeze(0)
    if query.layout != torch.jagged:
        return torch.nested.as_nested_tensor(list(values.split(_lengths(query), -2)))
    if query.lengths() is not None:
        values = values.where(_filled(query.offsets(), query.lengths(), values.shape[-2]), 0)
    bounds = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
    out = torch.nested.nested_tensor_from_jagged(
        values.movedim(-2, 0).contiguous(), query.offsets(), query.lengths(), **bounds
    )
    return out.transpose(1, 2) if query.dim() == 4 else out


def _check(query: Any, key: Any, value: Any) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not x.is_nested or x.layout != query.layout or x.dim() != query.dim() or x.size(0) != query.size(0):
            raise ValueError(f"query, key and value must all be nested, in one layout, rank and batch. {name} is not.")
        if x.dim() not in (3, 4) or (x.layout == torch.jagged and x._ragged_idx != x.dim() - 2):
            raise ValueError(
                f"A nested {name} must be [batch, heads, ragged length, head size] or [batch, ragged length, head "
                "size]. Of [batch, ragged length, heads, head size], pass .transpose(1, 2)."
            )
    if key.shape[-2] != value.shape[-2] if key.layout == torch.jagged else _lengths(key) != _lengths(value):
        raise ValueError("A nested key and value must have the same lengths; if jagged, the same offsets tensor.")


def _lengths(strided: Tensor) -> list[int]:
    return [part.shape[-2] for part in strided.unbind()]


def _packed(x: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """The tokens, where each sequence starts, and each one's length if there are holes between them."""
    if x.layout == torch.jagged:
        values, offsets, lengths = x.values(), x.offsets(), x.lengths()
    else:
        starts = [0, *itertools.accumulate(_lengths(x))]
        values, offsets, lengths = torch.cat(x.unbind(), -2), torch.tensor(starts, device=x.device), None
    return values[None] if x.dim() == 4 else values[None, None], offsets, lengths


def _filled(offsets: Tensor, lengths: Tensor, tokens: int) -> Tensor:
    token = torch.arange(tokens, device=offsets.device)
    sequence = sequence_of_each(offsets, token)
    within = token - offsets[sequence]
    return ((within >= 0) & (within < lengths[sequence]))[:, None]
