"""Joins attention results that were computed over disjoint keys."""

from collections.abc import Sequence

import torch
from torch import Tensor


def merge(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of attention over all the parts' keys. Differentiable; give a sink to one part only.

    Args:
        outs: Each part's output, `[..., Dv]`.
        lses: Each part's LSE, `[...]`. Of `varlen_attention`'s, which has its heads first, pass `lse.T`.
    """
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(f"merge needs one LSE for each of one or more outputs, got {len(lses)} for {len(outs)}.")
    outs, lses = list(outs), list(lses)  # indexing a stack would give each part a gradient as large as all of them
    for out, lse in zip(outs, lses, strict=True):
        if out.shape != outs[0].shape or lse.shape != out.shape[:-1]:
            raise ValueError(
                f"Each output must be {list(outs[0].shape)} and each LSE {list(outs[0].shape[:-1])}, got "
                f"{list(out.shape)} and {list(lse.shape)}. All parts must be for the same queries, in one layout: "
                "of varlen_attention's LSE, pass lse.T."
            )
    stacked = torch.stack(lses)
    stacked = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
    unseen = stacked == -torch.inf
    empty = unseen.all(0)
    stacked = stacked.masked_fill(empty, 0)  # a softmax over -inf alone has NaN gradients
    weights = stacked.softmax(0)[..., None]
    parts = [
        out.masked_fill(hidden, 0) * weight
        for out, hidden, weight in zip(outs, unseen[..., None], weights, strict=True)
    ]
    return sum(parts[1:], parts[0]).to(outs[0].dtype), stacked.logsumexp(0).masked_fill(empty, -torch.inf)
