"""Contenders that take `cu_seqlens`: the FlashAttention family. Offsets are built off the clock."""

import contextlib
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnmask.bench.problem import Attend, Problem
from attnmask.bench.trial import Unsupported


class Layout(NamedTuple):
    """Where the sequences lie among the batch's flattened tokens."""

    cu_q: Tensor
    cu_k: Tensor
    max_q: int
    max_k: int
    used: Tensor | None  # keys in use from each `cu_k`, where the sequences do not touch
    gather: Tensor | None  # the keys that are not padding, where padding forces a copy
    tokens: Tensor | None  # a row's tokens, with the prompt repeated for each continuation


def layout(p: Problem) -> Layout:
    w, rules = p.workload, p.rules
    if w.bias or "block_starts" in rules:
        raise Unsupported("no bias or block-causal mask")
    rows = torch.arange(w.batch + 1, device=p.device, dtype=torch.int32)
    cu_q, cu_k, used, gather, tokens = rows * w.q_len, rows * w.kv_len, None, None, None
    if "key_mask" in rules:
        gather, cu_k = rules["key_mask"].flatten().nonzero()[:, 0], _offsets(rules["key_mask"].sum(1))
    elif "branch_ids" in rules:
        branch = rules["branch_ids"][0]
        sequences = [((branch == 0) | (branch == n)).nonzero()[:, 0] for n in range(1, max(1, int(branch.max())) + 1)]
        tokens = torch.cat(sequences)
        cu_q = cu_k = _offsets(torch.tensor([len(x) for x in sequences] * w.batch, device=p.device))
    elif "kv_lengths" in rules:
        used = rules["kv_lengths"].int()
    elif "segment_ids" in rules and w.q_len != w.kv_len:
        used = rules["segment_ids"].sum(1).int()
        cu_k = torch.cat([cu_k[1:] - used, cu_k[-1:]])
    elif "segment_ids" in rules:
        ids = rules["segment_ids"] + rows[:-1, None] * (w.kv_len + 1)
        cu_q = cu_k = _offsets(ids.flatten().unique_consecutive(return_counts=True)[1])
    max_k = used.max() if used is not None and "kv_lengths" in rules else cu_k.diff().max()
    return Layout(cu_q, cu_k, int(cu_q.diff().max()), int(max_k), used, gather, tokens)


def _offsets(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0)).int()


def on_sequences(at: Layout, kernel: Callable[..., Tensor], has_backward: bool = True) -> Attend:
    """Runs `kernel(q, k, v, sinks)` on `[tokens, heads, head size]` tensors."""

    def call(q: Tensor, k: Tensor, v: Tensor, bias: None, sinks: Tensor | None) -> Tensor:
        batch = len(q)
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        if at.gather is not None:
            k, v = k.index_select(0, at.gather), v.index_select(0, at.gather)
        return kernel(q, k, v, sinks).unflatten(0, (batch, -1)).transpose(1, 2)

    return Attend(call, tokens=at.tokens, has_backward=has_backward and at.used is None)


def _on_rows(kernel: Callable[..., Tensor], has_backward: bool = True) -> Attend:
    """Whole rows need no offsets, and FlashAttention's `[batch, length, heads, head size]` call is its fastest."""

    def call(q: Tensor, k: Tensor, v: Tensor, bias: None, sinks: Tensor | None) -> Tensor:
        return kernel(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), sinks).transpose(1, 2)

    return Attend(call, has_backward=has_backward)


def _options(p: Problem, *lacks: str) -> dict[str, Any]:
    """The keywords that FlashAttention-3 and -4 share."""
    w = p.workload
    if w.dtype == "fp32":
        raise Unsupported("no fp32")
    for feature in lacks:
        if getattr(w, feature):
            raise Unsupported(f"no {feature.removesuffix('_p')}")
    return {"causal": p.rules.get("causal", False), "softcap": w.softcap or 0.0, "deterministic": w.deterministic}


def _has_whole_rows(p: Problem) -> bool:
    return set(p.rules) <= {"causal", "window"}


def _splits(p: Problem) -> int:
    """0 lets the library choose how to split the keys, which it needs against a cache."""
    return 1 if p.workload.train else 0


def fa2(p: Problem) -> Attend:
    """The copy inside torch."""
    causal, at = _options(p, "softcap", "sinks")["causal"], layout(p)
    left, right = p.rules.get("window", (None, None))
    run = partial(
        torch.ops.aten._flash_attention_forward, window_size_left=left, window_size_right=right, seqused_k=at.used
    )
    return on_sequences(at, lambda q, k, v, sinks: run(q, k, v, *at[:4], p.workload.dropout_p, causal, False)[0])


def fa3(module: str, has_backward: bool, p: Problem) -> Attend:
    options, at = _options(p, "dropout_p", "sinks"), layout(p)
    library = importlib.import_module(module)
    options |= {"window_size": p.rules.get("window", (-1, -1)), "num_splits": _splits(p)}
    if _has_whole_rows(p):
        return _on_rows(lambda q, k, v, sinks: library.flash_attn_func(q, k, v, **options), has_backward)
    run = partial(library.flash_attn_varlen_func, seqused_k=at.used, **options)
    return on_sequences(at, lambda q, k, v, sinks: run(q, k, v, *at[:4]), has_backward)


def fa4(p: Problem) -> Attend:
    if _splits(p) == 0:
        attend = _fa4(p, 0)
        with contextlib.suppress(AssertionError, NotImplementedError):  # one that cannot split here is still a peer
            attend.call(*p.inputs)
            return attend
    return _fa4(p, 1)


def _fa4(p: Problem, splits: int) -> Attend:
    options, at = _options(p, "dropout_p") | {"num_splits": splits}, layout(p)
    library = importlib.import_module("flash_attn.cute")
    options["window_size"] = p.rules.get("window", (None, None))
    if _has_whole_rows(p):
        return _on_rows(lambda q, k, v, sinks: library.flash_attn_func(q, k, v, learnable_sink=sinks, **options)[0])
    options |= {"cu_seqlens_q": at.cu_q, "cu_seqlens_k": at.cu_k, "max_seqlen_q": at.max_q, "max_seqlen_k": at.max_k}
    run = partial(library.flash_attn_varlen_func, seqused_k=at.used, **options)
    return on_sequences(at, lambda q, k, v, sinks: run(q, k, v, learnable_sink=sinks)[0])
