"""What a call needs when its batch rows or heads are split among ranks, by DTensor or by context parallelism."""

import math

import torch
from torch import Tensor

from attnmask.core.call import accumulator_dtype
from attnmask.core.plan import Plan

# The axis along which each operand, other than q, k and v, varies with the batch row or the query head.
BATCH_AXES = dict.fromkeys(("bias", *Plan._fields), 0)
HEAD_AXES = dict.fromkeys(("bias", *Plan._fields), 1) | {"table": 0, "sinks": 0}

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def seed_for_shard(seed: Tensor | None, shard: int) -> Tensor | None:
    """Dropout counts rows from 0 on each rank, so ranks that were seeded alike would drop the same pattern."""
    return None if seed is None else seed ^ (shard * _GOLDEN_RATIO % 2**62)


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
