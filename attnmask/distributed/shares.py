"""Cuts a call's operands down to one rank's heads or queries."""

import math

import torch
from torch import Tensor

from attnmask.backends.torch.planner import Span, write_members
from attnmask.core.call import Call, accumulator_dtype
from attnmask.core.plan import ALT, DEAD, HI, INTERVAL_FIELDS, LO, TAG, WORD, Plan, allowed_pairs
from attnmask.mask import _PAIRS_PER_CHUNK, planning
from attnmask.mask.rules import check_rules

# The axis along which each operand, other than q, k and v, varies with the batch row or the query head.
BATCH_AXES = dict.fromkeys(("bias", *Plan._fields), 0)
HEAD_AXES = dict.fromkeys(("bias", *Plan._fields), 1) | {"table": 0, "sinks": 0}

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def seed_for_share(seed: Tensor | None, share: int) -> Tensor | None:
    """Dropout counts rows from 0 on each rank, so ranks that were seeded alike would drop the same pattern."""
    return None if seed is None else seed ^ (share * _GOLDEN_RATIO % 2**62)


def kv_heads_for(kv: Tensor, group: int, first: int, last: int, cut_every: int = 0) -> Tensor:
    """The KV heads for query heads `first` to `last`, where `group` of those share one.

    Where the range, or a cut after each `cut_every` heads, splits a group, heads are repeated until groups are equal.
    """
    run = math.gcd(group, first, last, cut_every)
    if run == group:
        return kv[:, first // group : last // group]
    heads = torch.arange(first // run, last // run, device=kv.device) * run // group
    # The backward pass sums the copies' gradients, in the dtype that they were copied in.
    return kv.to(accumulator_dtype(kv.dtype)).index_select(1, heads).to(kv.dtype)


def for_heads(call: Call, first: int, count: int) -> Call:
    """The call with its mask, biases and sinks for `count` query heads."""
    operands = {name: getattr(call, name) for name in HEAD_AXES}
    return call._replace(
        **{
            name: x.narrow(HEAD_AXES[name], first, count)
            for name, x in operands.items()
            if x is not None and x.shape[HEAD_AXES[name]] != 1
        }
    )


def for_queries(call: Call, rows: Tensor) -> Call:
    """The call with its mask and biases for the queries at `rows`, which rise."""
    if call.bias is not None and call.bias.shape[2] != 1:
        call = call._replace(bias=call.bias.index_select(2, rows))
    if call.q_index is not None:
        call = call._replace(q_index=call.q_index[rows])
    return call if call.plan is None else call._replace(**plan_for_queries(call.plan, rows)._asdict())


def plan_for_queries(plan: Plan, rows: Tensor) -> Plan:
    """A key that only other queries see comes out dead, as the kernels require."""
    if plan.query_bits is not None:
        return _dense_plan_for_queries(plan, rows)
    queries, keys = _with_tags(plan.queries.index_select(3, rows)), _with_tags(plan.keys)
    new_keys = torch.empty_like(keys)
    if not (queries.numel() and keys.numel()):
        planning._fill_dead(new_keys)
        return Plan(queries, new_keys)
    groups = [queries[:, :, TAG].long()]
    if queries.shape[2] > ALT:
        groups.append(queries[:, :, ALT].long().masked_fill(queries[:, :, ALT] == queries[:, :, TAG], DEAD))
    reach = Span(*(torch.searchsorted(rows, keys[:, :, end].long()) for end in (LO, HI)))
    write_members(new_keys, [keys[:, :, TAG].long()], groups, reach)
    return Plan(queries, new_keys)


def _with_tags(tokens: Tensor) -> Tensor:
    """Bare intervals promise that those of neighbours touch, which no longer holds once queries are left out."""
    if tokens.shape[2] > INTERVAL_FIELDS:
        return tokens
    tag = torch.zeros_like(tokens[:, :, :1]).masked_fill(tokens[:, :, HI, None] == 0, DEAD)
    return torch.cat([tokens, tag, torch.ones_like(tag)], 2)


def _dense_plan_for_queries(plan: Plan, rows: Tensor) -> Plan:
    batch, heads, _, kv_len = plan.keys.shape
    rules = check_rules(q_len=len(rows), kv_len=kv_len, device=rows.device)._replace(batch=batch)
    step = max(1, _PAIRS_PER_CHUNK // max(1, batch * heads * kv_len * WORD)) * WORD
    every_key = torch.arange(kv_len, device=rows.device)
    return planning.plan_pairs((allowed_pairs(plan, chunk, every_key) for chunk in rows.split(step)), rules)
