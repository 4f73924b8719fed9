"""Position ids for packed rows, so that each document and each branch is numbered as if it ran alone."""

import torch
from torch import Tensor

from attnmask.core.library import tile_rows
from attnmask.mask.keywords import given_rules
from attnmask.mask.rules import check_rules


def position_ids(
    segment_ids: Tensor | None = None, *, branch_ids: Tensor | None = None, pad_id: int | None = None
) -> Tensor:
    """int64 `[B, L]`: how many earlier tokens each token sees under these rules and `causal=True`.

    Positions restart in each segment, each branch continues from its prompt, and padding has position 0.
    """
    if segment_ids is None and branch_ids is None:
        raise ValueError("position_ids needs segment_ids, branch_ids or both.")
    keywords = {"segment_ids": segment_ids, "branch_ids": branch_ids, "pad_id": pad_id, "causal": True}
    rules = check_rules(given_rules("position_ids", keywords))
    shape = (rules.batch, rules.kv_len)
    segments = torch.zeros(shape, device=rules.device) if segment_ids is None else tile_rows(segment_ids, rules.batch)
    segments = segments.long()
    if branch_ids is None:
        positions = _count_earlier(torch.ones_like(segments), segments)
    else:
        branches = tile_rows(branch_ids, rules.batch).long()
        in_prompt = (branches == 0).long()
        positions = _count_earlier(in_prompt, segments) + _count_earlier(1 - in_prompt, segments, branches)
    return positions if rules.pad_id is None else positions.masked_fill(segments == rules.pad_id, 0)


def _count_earlier(counted: Tensor, *groupings: Tensor) -> Tensor:
    """For each token, the sum of `counted` over the earlier tokens that agree with it in every grouping."""
    order = torch.arange(counted.shape[1], device=counted.device).expand_as(counted)
    for ids in groupings:
        order = order.gather(1, ids.gather(1, order).argsort(dim=1, stable=True))
    in_order = torch.stack([ids.gather(1, order) for ids in groupings])
    opens_group = (in_order != in_order.roll(1, -1)).any(0)
    counted = counted.gather(1, order)
    before = counted.cumsum(1) - counted
    return torch.empty_like(before).scatter(1, order, before - (before * opens_group).cummax(1).values)
