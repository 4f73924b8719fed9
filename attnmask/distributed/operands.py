"""Cuts a call's operands down to one rank's heads or queries."""

import torch
from torch import Tensor

from attnmask.backends.torch.planner import Span, write_members
from attnmask.core.call import Call
from attnmask.core.plan import ALT, DEAD, HI, INTERVAL_FIELDS, LO, TAG, Plan, allowed_pairs
from attnmask.core.shards import HEAD_AXES
from attnmask.mask import planning
from attnmask.mask.rules import check_rules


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
        planning.fill_dead(new_keys)
        return Plan(queries, new_keys)
    groups = [queries[:, :, TAG].long()]
    if queries.shape[2] > ALT:
        groups.append(queries[:, :, ALT].long().masked_fill(queries[:, :, ALT] == queries[:, :, TAG], DEAD))
    interval = Span(*(torch.searchsorted(rows, keys[:, :, end].long()) for end in (LO, HI)))
    write_members(new_keys, [keys[:, :, TAG].long()], groups, interval)
    return Plan(queries, new_keys)


def _with_tags(tokens: Tensor) -> Tensor:
    """Bare intervals promise that those of neighbours touch, which no longer holds once queries are left out."""
    if tokens.shape[2] > INTERVAL_FIELDS:
        return tokens
    tag = torch.zeros_like(tokens[:, :, :1]).masked_fill(tokens[:, :, HI, None] == 0, DEAD)
    return torch.cat([tokens, tag, torch.ones_like(tag)], 2)


def _dense_plan_for_queries(plan: Plan, rows: Tensor) -> Plan:
    batch, heads, _, kv_len = plan.keys.shape
    rules = check_rules({"q_len": len(rows), "kv_len": kv_len, "device": rows.device})._replace(batch=batch)
    step = planning.queries_per_chunk(batch * heads * kv_len)
    every_key = torch.arange(kv_len, device=rows.device)
    return planning.plan_pairs((allowed_pairs(plan, chunk, every_key) for chunk in rows.split(step)), rules)
