"""The ops that build plans: Triton kernels on a GPU, PyTorch operations elsewhere."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from attnmask.core import dispatch
from attnmask.core.library import define_opaque
from attnmask.core.limits import check_lengths
from attnmask.core.plan import DEAD_TOKEN, HI, WORD, Plan, new_bits, new_tokens
from attnmask.core.rules import FAR, Rules
from attnmask.core.schema import signature

PAIRS_PER_CHUNK = 2**25


def _ordinary_tensors(build: Callable[..., Any]) -> Callable[..., Any]:
    """A mask built under `inference_mode` may be used in training later, where autograd must save it."""

    @functools.wraps(build)
    def wrapped(*args: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
            return build(*args)
        with torch.inference_mode(False), torch.no_grad():
            return build(*args)

    return wrapped


@_ordinary_tensors
def _plan_rules(*args: Any) -> tuple[Tensor, Tensor]:
    rules = Rules._make(args)
    check_lengths(rules.q_len, rules.kv_len)
    queries, keys = rules.new_plan()
    if queries.numel() and keys.numel():
        dispatch.planner(queries.device).plan_rules(rules, queries, keys)
    else:
        fill_dead(queries, keys)
    return queries, keys


def _new_offset_plan(cu_q: Tensor, cu_k: Tensor, q_len: int, kv_len: int, *bounds: Any) -> tuple[Tensor, Tensor]:
    return new_tokens(cu_q, 1, 1, q_len), new_tokens(cu_q, 1, 1, kv_len)


@_ordinary_tensors
def _plan_offsets(
    cu_q: Tensor, cu_k: Tensor, q_len: int, kv_len: int, left: int | None, right: int | None
) -> tuple[Tensor, Tensor]:
    check_lengths(q_len, kv_len)
    queries, keys = _new_offset_plan(cu_q, cu_k, q_len, kv_len)
    q_offsets = _rising("cu_seqlens_q", cu_q, q_len)
    k_offsets = q_offsets if cu_k is cu_q and q_len == kv_len else _rising("cu_seqlens_k", cu_k, kv_len)
    if q_len and kv_len and len(cu_q) > 1:
        left, right = (FAR if bound is None else min(bound, FAR) for bound in (left, right))
        dispatch.planner(cu_q.device).plan_offsets(q_offsets, k_offsets, left, right, queries, keys)
    else:
        fill_dead(queries, keys)
    return queries, keys


def _rising(name: str, offsets: Tensor, length: int) -> Tensor:
    """Offsets that never fall. On a GPU a check would stall the host, so one that falls counts as the one before."""
    if not offsets.is_cpu:
        return offsets.cummax(0).values
    if (offsets.diff() < 0).any() or offsets[0] < 0 or offsets[-1] > length:
        raise ValueError(f"{name} must not fall and must lie within the {length} tokens, got {offsets}.")
    return offsets.contiguous()


@_ordinary_tensors
def _pack(pairs: Tensor, batch: int, queries: Tensor | None, keys: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    check_lengths(*pairs.shape[2:])
    bits = new_bits(pairs, batch)
    if bits[0].numel():
        within = None if queries is None or keys is None else Plan(queries.contiguous(), keys.contiguous())
        dispatch.planner(pairs.device).pack(pairs, within, *bits)
    return bits


def _new_traced_plan(query_bits: Tensor, key_bits: Tensor) -> tuple[Tensor, Tensor]:
    return new_tokens(query_bits, *query_bits.shape[:3]), new_tokens(key_bits, *key_bits.shape[:3])


@_ordinary_tensors
def _trace(query_bits: Tensor, key_bits: Tensor) -> tuple[Tensor, Tensor]:
    queries, keys = _new_traced_plan(query_bits, key_bits)
    if query_bits.numel():
        for bits, tokens in ((query_bits, queries), (key_bits, keys)):
            dispatch.planner(bits.device).trace(bits.contiguous(), tokens)
    else:
        fill_dead(queries, keys)
    return queries, keys


def fill_dead(*sides: Tensor) -> None:
    for tokens in sides:
        for field, value in enumerate(DEAD_TOKEN[: tokens.shape[2]]):
            tokens[:, :, field] = value


plan_rules = define_opaque(
    f"_plan({signature(Rules, pad_id='int?')}) -> (Tensor, Tensor)",
    _plan_rules,
    lambda *args: Rules(*args).new_plan(),
)
plan_offsets = define_opaque(
    "_plan_offsets(Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt q_len, SymInt kv_len, SymInt? left, "
    "SymInt? right) -> (Tensor, Tensor)",
    _plan_offsets,
    _new_offset_plan,
)
pack_bits = define_opaque(
    "_pack(Tensor pairs, SymInt batch, Tensor? queries, Tensor? keys) -> (Tensor, Tensor, Tensor)",
    _pack,
    lambda pairs, batch, queries, keys: new_bits(pairs, batch),
)
trace_bits = define_opaque("_trace(Tensor query_bits, Tensor key_bits) -> (Tensor, Tensor)", _trace, _new_traced_plan)


def queries_per_chunk(pairs_per_query: int) -> int:
    return max(1, PAIRS_PER_CHUNK // max(1, pairs_per_query * WORD)) * WORD


def plan_pairs(chunks: Iterable[Tensor], rules: Rules) -> Plan:
    """Plans the pairs that both the rules and a dense mask allow. The mask comes in runs of whole words of queries."""
    queries, keys = plan_rules(*rules) if rules.hide_any else (None, None)
    parts, first = [], 0
    for pairs in chunks:
        last = first + pairs.shape[2]
        parts.append(pack_bits(pairs, rules.batch, None if queries is None else queries[..., first:last], keys))
        first = last
    query_bits, key_bits, cells = parts[0] if len(parts) == 1 else _join(parts)
    queries, keys = trace_bits(query_bits, key_bits)
    return Plan(queries, keys, query_bits, key_bits, cells)


@_ordinary_tensors
def _join(parts: list[tuple[Tensor, ...]]) -> list[Tensor]:
    return [torch.cat([part[index] for part in parts], query_axis) for index, query_axis in enumerate((2, 3, 2))]


@_ordinary_tensors
def move(tensors: list[Tensor], device: torch.device | str | int) -> list[Tensor]:
    return [tensor.to(device=device) for tensor in tensors]


@_ordinary_tensors
def repeat_query(plan: Plan, q_len: int) -> Plan:
    """The plan of `q_len` queries that each see what the plan's one query sees."""
    keys = plan.keys.clone()
    keys[:, :, HI] *= q_len
    return Plan(plan.queries.repeat(1, 1, 1, q_len), keys)
