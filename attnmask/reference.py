"""The definition of attnmask's results, in dense PyTorch. It shares no code with the backends that it checks."""

import torch
from torch import Tensor


def allowed(
    q_len: int,
    kv_len: int,
    device: torch.device | str = "cpu",
    *,
    segment_ids: Tensor | None = None,
    pad_id: int | None = None,
    q_segment_ids: Tensor | None = None,
    key_mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    causal: bool = False,
    block_starts: Tensor | None = None,
    window: tuple[int | None, int | None] | None = None,
    q_offset: int | Tensor | None = None,
    branch_ids: Tensor | None = None,
) -> Tensor:
    """Bool `[B|1, 1, Lq, Lk]`: the meaning of `Mask`'s rules."""
    filled = torch.as_tensor(kv_len if kv_lengths is None else kv_lengths, device=device).long().reshape(-1, 1, 1)
    starts = filled if q_offset is None else torch.as_tensor(q_offset)
    offsets = [start - q_len * (q_offset is None) for start in starts.flatten().tolist()]

    def positions(shift: int = 0) -> Tensor:
        """The queries' positions plus `shift`, summed as Python's ints, which do not wrap."""
        firsts = [min(max(offset + shift, -q_len), kv_len) for offset in offsets]
        return torch.tensor(firsts, device=device).long().view(-1, 1, 1) + torch.arange(q_len, device=device)[:, None]

    i, j = positions(), torch.arange(kv_len, device=device)
    ok = (j < filled).expand(-1, q_len, -1)
    among_keys = (i >= 0) & (i < kv_len)

    def at_queries(per_key: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(per_key.long(), (0, 1))
        return padded[:, :, None].take_along_dim(i.clamp(0, kv_len), 1)

    if segment_ids is not None:
        ids = segment_ids.long()[:, None]
        if q_segment_ids is None:
            ok = ok & among_keys & (at_queries(segment_ids) == ids)
        else:
            ok = ok & (q_segment_ids.long()[:, :, None] == ids)
        if pad_id is not None:
            ok = ok & (ids != pad_id)
    if key_mask is not None:
        ok = ok & key_mask.bool()[:, None]
    if causal:
        ok = ok & (j <= i)
    if block_starts is not None:
        block = (block_starts != 0).cumsum(1)
        ok = ok & among_keys & (block[:, None] <= at_queries(block))
    if branch_ids is not None:
        branch = branch_ids.long()[:, None]
        ok = ok & among_keys & ((branch == 0) | (branch == at_queries(branch_ids)))
    left, right = window or (None, None)
    if left is not None:
        ok = ok & (positions(-left) <= j)
    if right is not None:
        ok = ok & (j <= positions(right))
    return ok[:, None]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | tuple[Tensor, ...] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """Output and LSE, differentiable, computed in `dtype`: fp64 for the truth, q's own for plain PyTorch's error.

    `mask` is bool and `dropout` multiplies the weights; like each bias, they broadcast to `[B, Hq, Lq, Lk]`.
    """
    group = q.shape[1] // max(k.shape[1], 1)
    k, v = (x.to(dtype).repeat_interleave(group, 1) for x in (k, v))
    scores = q.to(dtype) @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    hidden = torch.zeros_like(scores, dtype=torch.bool) if mask is None else ~mask.expand_as(scores)
    for term in () if bias is None else bias if isinstance(bias, tuple) else (bias,):
        hides = term < torch.finfo(term.dtype).min / 2
        scores, hidden = scores + term.masked_fill(hides, 0), hidden | hides
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    empty = (scores == -torch.inf).all(3, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(3).masked_fill(empty, 0)[..., : k.shape[2]]
    if dropout is not None:
        weights = weights * dropout
    return weights.to(dtype) @ v, scores.logsumexp(3).masked_fill(empty[..., 0], -torch.inf)


def share_of_tolerance(found: Tensor, plain: Tensor, truth: Tensor, least_scale: float = 0.0) -> float:
    """The largest error as a share of what is promised: twice plain PyTorch's, plus four ulps of the largest value.

    Where a result is a sum that cancels, `least_scale` is the size of its terms. NaN if `found` holds one.
    """
    truth = truth.detach().cpu().double()
    finite = truth.isfinite()
    if not torch.equal(found.detach().cpu().double()[~finite], truth[~finite]):
        return torch.inf
    if not finite.any():
        return 0.0
    error, plain_error = ((x.detach().cpu().double() - truth)[finite].abs().max().item() for x in (found, plain))
    scale = max(truth[finite].abs().max().item(), least_scale)
    return error and error / (2 * plain_error + 4 * torch.finfo(found.dtype).eps * scale + 1e-300)
