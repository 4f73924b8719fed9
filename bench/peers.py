"""The peers that come with torch, each given its best case: masks and block masks are built off the clock."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnmask.bench.problem import Attend, Problem
from attnmask.bench.trial import Unsupported

_HIDDEN = -3e4  # hides a pair, fits fp16, and leaves an empty row finite
_MOST_SCORES = 3e8


def sdpa_mask(p: Problem) -> tuple[Tensor | None, bool]:
    """The smallest bool mask that says what the rules do, and `is_causal`."""
    if p.workload.softcap or p.workload.sinks:
        raise Unsupported("no softcap or sinks")
    if set(p.rules) == {"causal"} and p.workload.q_len == p.workload.kv_len and not p.workload.bias:
        return None, True
    if set(p.rules) == {"key_mask"}:
        return p.rules["key_mask"][:, None, None], False
    return p.dense if p.rules else None, False


def float_mask(p: Problem, mask: Tensor | None, hidden: float = _HIDDEN) -> Callable[[Tensor | None], Tensor | None]:
    """Returns the function from `Inputs.bias` to SDPA's `attn_mask`. Only a learned bias is added on the clock."""
    w, additive = p.workload, None
    if w.bias not in (None, "keys"):
        p.require_room(w.heads * (1 if mask is None else len(mask)))
    if mask is not None:
        additive = _aligned(torch.zeros_like(mask, dtype=p.dtype).masked_fill_(~mask, hidden))

    def joined(bias: Tensor | None) -> Tensor | None:
        bias = p.dense_bias(bias)
        return additive if bias is None else bias.to(p.dtype) if additive is None else bias.to(p.dtype) + additive

    if p.learns_bias:
        return joined
    fixed = joined(p.inputs.bias)
    fixed = fixed if fixed is None or fixed is additive else _aligned(fixed)
    return lambda bias: fixed


def _aligned(mask: Tensor) -> Tensor:
    """With rows that start at multiples of 16, which SDPA would otherwise arrange in every call."""
    return F.pad(mask, (0, -mask.shape[3] % 16))[..., : mask.shape[3]]


def sdpa(backend_name: str | None, p: Problem) -> Attend:
    """On one `SDPBackend`, given by name since the enum does not pickle, or on torch's own choice."""
    backend = getattr(SDPBackend, backend_name) if backend_name else None
    w, (mask, causal) = p.workload, sdpa_mask(p)
    if backend == SDPBackend.FLASH_ATTENTION and (mask is not None or w.bias):
        raise Unsupported("no mask or bias")
    if backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION) and w.dtype == "fp32":
        raise Unsupported("no fp32")
    attn_mask = float_mask(p, mask)
    repeat = w.group if backend == SDPBackend.EFFICIENT_ATTENTION else 1

    def call(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: None) -> Tensor:
        if repeat > 1:
            k, v = (x[:, :, None].expand(-1, -1, repeat, -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(
            q, k, v, attn_mask(bias), w.dropout_p, causal, enable_gqa=repeat < w.group
        )

    return Attend(call) if backend is None else Attend(call, partial(sdpa_kernel, backend))


def plain(p: Problem) -> Attend:
    """Two matrix products and a softmax, compiled."""
    w = p.workload
    p.require_room(w.batch * w.heads, _MOST_SCORES)
    dense = p.dense

    def call(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None) -> Tensor:
        scores = (q.reshape(w.batch, w.kv_heads, -1, w.dim) @ k.mT).view(*q.shape[:3], -1).float() * w.dim**-0.5
        if w.softcap:
            scores = w.softcap * (scores / w.softcap).tanh()
        if (bias := p.dense_bias(bias)) is not None:
            scores = scores + bias
        scores = scores.masked_fill(~dense, _HIDDEN)
        weights = (
            scores.softmax(-1) if sinks is None else _beside_sinks(scores.softmax(-1), scores.logsumexp(-1), sinks)
        )
        weights = F.dropout(weights, w.dropout_p) if w.dropout_p else weights
        return (weights.to(v.dtype).view(w.batch, w.kv_heads, -1, w.kv_len) @ v).view(q.shape)

    return Attend(torch.compile(call, dynamic=False))


def _beside_sinks(x: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Weights or an output, less the share that the sinks take."""
    return (x * (lse - sinks[:, None]).sigmoid()[..., None]).to(x.dtype)


def mask_mod(p: Problem) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    """The rules in FlexAttention's form."""
    rules, q_len, kv_len = p.rules, p.workload.q_len, p.workload.kv_len
    ids, branch, filled = (rules[x].int() if x in rules else None for x in ("segment_ids", "branch_ids", "kv_lengths"))
    block = rules["block_starts"].cumsum(-1).int() if "block_starts" in rules else None
    keys, pad_id, causal, window = (rules.get(name) for name in ("key_mask", "pad_id", "causal", "window"))

    def allowed(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        i, ok = i + (kv_len - q_len if filled is None else filled[b] - q_len), j >= 0
        if ids is not None:
            ok = ok & (ids[b, i] == ids[b, j])
            if pad_id is not None:
                ok = ok & (ids[b, j] != pad_id)
        if keys is not None:
            ok = ok & keys[b, j]
        if block is not None:
            ok = ok & (block[b, j] <= block[b, i])
        if branch is not None:
            ok = ok & ((branch[b, j] == 0) | (branch[b, j] == branch[b, i]))
        if causal:
            ok = ok & (j <= i)
        return ok & (j >= i - window[0]) if window else ok

    return allowed


def score_mod(p: Problem, bias: Tensor | None) -> Callable[..., Tensor] | None:
    softcap, by_key, relative = p.workload.softcap, p.workload.bias == "keys", p.relative

    def modified(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if softcap:
            score = softcap * (score / softcap).tanh()
        if bias is None:
            return score
        if relative is not None:
            return score + bias[h, relative.q_index[i] + relative.k_index[j]]
        return score + (bias[b, 0, 0, j] if by_key else bias[0, h, i, j])

    return modified if softcap or bias is not None else None


def flex(mode: str | None, p: Problem) -> Attend:
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    w = p.workload
    if w.dropout_p:
        raise Unsupported("no dropout")
    build = partial(torch.compile(create_block_mask), mask_mod(p), w.batch, None, w.q_len, w.kv_len, p.device)
    block_mask = build() if p.rules else None
    compiled: Any = partial(torch.compile(flex_attention, dynamic=False, mode=mode), enable_gqa=w.group > 1)
    beside_sinks = torch.compile(_beside_sinks, dynamic=False)

    def call(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None) -> Tensor:
        if sinks is None:
            return compiled(q, k, v, score_mod(p, bias), block_mask)
        out, aux = compiled(q, k, v, score_mod(p, bias), block_mask, return_aux=AuxRequest(lse=True))
        return beside_sinks(out, aux.lse, sinks)

    return Attend(call, build_mask=build if p.rules else None, has_backward=p.device.type == "cuda")
