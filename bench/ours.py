"""attnmask as a contender, through each of its backends and interfaces."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attnmask
from attnmask import Mask
from attnmask.bench import peers, varlen
from attnmask.bench.problem import Attend, Problem
from attnmask.bench.trial import Unsupported


def _options(p: Problem) -> dict[str, Any]:
    return {"softcap": p.workload.softcap, "dropout_p": p.workload.dropout_p}


def _builder(p: Problem) -> Callable[[], Mask] | None:
    sizes: dict[str, Any] = {"q_len": p.workload.q_len, "kv_len": p.workload.kv_len, "device": p.device}
    return partial(Mask, **sizes, **p.rules) if p.rules else None


def _attention(p: Problem, build: Callable[[], Mask] | None, **keywords: Any) -> Callable[..., Tensor]:
    mask, options = build and build(), _options(p) | keywords

    def call(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None) -> Tensor:
        return attnmask.attention(q, k, v, mask, bias=p.wrap_bias(bias), sinks=sinks, **options)

    return call


def planned(p: Problem) -> Attend:
    build = _builder(p)
    return Attend(_attention(p, build), build_mask=build)


def on_backend(backend: str, p: Problem) -> Attend:
    return Attend(_attention(p, _builder(p), backend=backend))


def from_dense(p: Problem) -> Attend:
    if not p.rules:
        raise Unsupported("no mask")
    build = partial(Mask.from_dense, p.dense)
    return Attend(_attention(p, build), build_mask=build, mask_bytes=p.dense.numel())


def keywords(p: Problem) -> Attend:
    """Plans the mask in every call."""
    return Attend(_attention(p, None, **p.rules))


def compiled(p: Problem) -> Attend:
    return Attend(torch.compile(_attention(p, _builder(p)), fullgraph=True, dynamic=True))


def op(p: Problem) -> Attend:
    build = _builder(p)
    run = partial(torch.ops.attnmask.attention, plan=build().plan if build else None, **_options(p))

    def call(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None) -> Tensor:
        if p.relative is None:
            return run(q, k, v, bias=bias, sinks=sinks)
        return run(q, k, v, relative_bias=[bias, p.relative.q_index, p.relative.k_index], sinks=sinks)

    return Attend(call)


def packed_tokens(p: Problem) -> Attend:
    at = varlen.layout(p)
    if at.used is not None:
        raise Unsupported("no gaps between sequences")
    options = _options(p) | {name: x for name, x in p.rules.items() if name in ("causal", "window")}

    def kernel(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return attnmask.varlen_attention(q, k, v, at.cu_q, at.cu_k, sinks=sinks, **options)

    return varlen.on_sequences(at, kernel)


def sdpa_drop_in(p: Problem) -> Attend:
    mask, causal = peers.sdpa_mask(p)
    attn_mask = peers.float_mask(p, mask, -torch.inf) if p.workload.bias else lambda bias: mask
    run = partial(attnmask.scaled_dot_product_attention, dropout_p=p.workload.dropout_p, is_causal=causal)
    return Attend(lambda q, k, v, bias, sinks: run(q, k, v, attn_mask(bias), enable_gqa=True))
