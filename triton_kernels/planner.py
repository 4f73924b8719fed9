"""Launches the planning kernels. Each function fills the tensors that it is given last, with no host sync."""

from typing import Final

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from attnmask.core.plan import TAG, TAGGED_FIELDS, Plan
from attnmask.core.rules import Rules
from attnmask.triton_kernels import dense_kernels, offset_kernels, rule_kernels
from attnmask.triton_kernels.launch import Launch, Strides, prepared
from attnmask.triton_kernels.rule_kernels import BLOCK, SLOT_SIZE, RuleStrides

_RULE_TENSORS: Final = 7  # the rules that are tensors come first


def plan_rules(rules: Rules, queries: Tensor, keys: Tensor) -> None:
    if rules.block_starts is not None:
        rules = rules._replace(block_starts=rules.block_starts.bool().cumsum(1, dtype=torch.int32).contiguous())
    tensors = rules[:_RULE_TENSORS]
    launches, table_size = prepared(_prepare_rules, tensors, (*rules[_RULE_TENSORS:], queries.device), rules)
    at = rule_kernels.RulePointers(*tensors, queries.new_zeros(table_size) if table_size else None, queries, keys)
    for launch in launches:
        launch(at, queries.device)


def _prepare_rules(rules: Rules) -> tuple[list[Launch], int]:
    rows, q_len, kv_len, branched = rules.batch * rules.heads, rules.q_len, rules.kv_len, rules.branch_ids is not None
    members = kv_len + q_len * (2 if branched else 1)
    # At most this many groups: queries add some only with ids of their own, and each branch implies its segment's.
    groups = kv_len + (0 if rules.q_segment_ids is None else q_len)
    groups = 2 * groups if branched else 1 if rules.segment_ids is None else groups
    slots = next_power_of_2(max(2 * groups, BLOCK.value))
    strides = [x if x is None else RuleStrides(len(x), x.stride(0), x.stride(-1)) for x in rules[:_RULE_TENSORS]]
    layout = rule_kernels.RuleLayout._make(
        [
            *strides,
            0 if rules.key_mask is None else rules.key_mask.stride(1),
            *(rules.heads, q_len, kv_len, members, slots, rules.q_offset or 0),
            *(-1 if bound is None else bound for bound in (rules.left, rules.right)),
            rules.pad_id or 0,
        ]
    )
    given = (rule is not None for rule in (rules.q_offset, rules.left, rules.pad_id))
    config = rule_kernels.RuleConfig(rules.fields, rules.queries_among_keys, *given)
    blocks = cdiv(q_len, BLOCK.value) + cdiv(kv_len, BLOCK.value)
    plan_tokens = Launch(rule_kernels.attnmask_plan_tokens, rows * blocks, layout, config)
    if rules.fields <= TAG:
        return [plan_tokens], 0
    record_groups = Launch(rule_kernels.attnmask_plan_groups, rows * cdiv(members, BLOCK.value), layout, config)
    return [record_groups, plan_tokens], rows * slots * SLOT_SIZE.value


def plan_offsets(q_offsets: Tensor, k_offsets: Tensor, left: int, right: int, queries: Tensor, keys: Tensor) -> None:
    def prepare() -> Launch:
        q_len, kv_len = queries.shape[3], keys.shape[3]
        sides = offset_kernels.OffsetSide(q_len, left, right), offset_kernels.OffsetSide(kv_len, right, left)
        layout = offset_kernels.OffsetLayout(*sides, len(q_offsets))
        return Launch(
            offset_kernels.attnmask_plan_offsets, cdiv(max(q_len, kv_len), BLOCK.value), layout, TAGGED_FIELDS
        )

    at = offset_kernels.OffsetPointers(q_offsets, k_offsets, queries, keys)
    prepared(prepare, at, (left, right, queries.device))(at, queries.device)


def pack(pairs: Tensor, within: Plan | None, query_bits: Tensor, key_bits: Tensor, cells: Tensor) -> None:
    def prepare() -> Launch:
        batch, heads, query_words, key_words = cells.shape
        programs = batch * heads * query_words * cdiv(key_words, dense_kernels.PACKED_WORDS.value)
        layout = dense_kernels.PackLayout(Strides.of(pairs), *pairs.shape)
        return Launch(
            dense_kernels.attnmask_plan_bits, programs, layout, 0 if within is None else within.queries.shape[2]
        )

    queries, keys = (None, None) if within is None else within[:2]
    at = dense_kernels.PackPointers(pairs, queries, keys, query_bits, key_bits, cells)
    prepared(prepare, at[:4], (pairs.device,))(at, pairs.device)


def trace(bits: Tensor, tokens: Tensor) -> None:
    def prepare() -> Launch:
        batch, heads, length, words = bits.shape
        programs = batch * heads * cdiv(length, dense_kernels.TRACED_TOKENS.value)
        return Launch(
            dense_kernels.attnmask_plan_intervals, programs, dense_kernels.TraceLayout(length, words), TAGGED_FIELDS
        )

    prepared(prepare, (bits,), (bits.device,))(dense_kernels.TracePointers(bits, tokens), bits.device)
