"""The score pipeline on one tile, shared by both passes."""

import torch
from torch import Tensor

from attnmask.backends.torch.tiles import Strip, Tile
from attnmask.core import dropout
from attnmask.core.call import LOG2_E, Call, hides_below

# Up to this many, BLAS takes the keys on the left as dot products. The other way has twice their error.
_FEW_ROWS = 8


def operand(x: Tensor, dtype: torch.dtype, garbage: Tensor | None) -> Tensor:
    """`x` widened, with zeros for tokens that may hold NaN: a zero weight would not cancel it."""
    return x.to(dtype) if garbage is None else x.to(dtype).masked_fill(garbage, 0)


def by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    """`[B, Hq, L, n]` as `[B, Hkv, group * L, n]`, so that one product serves a whole group of heads."""
    return x.reshape(x.shape[0], kv_heads, -1, x.shape[3])


def to_logit(call: Call) -> float:
    """What turns a score into a logit. As in the kernels, a raw score is scaled only once ROW_MAX is taken off."""
    return call.score_scale if call.raw_scores else 1.0


def queries(call: Call, strip: Strip, dtype: torch.dtype, dead: Tensor | None) -> Tensor:
    """By KV head, and scaled unless the scores are raw."""
    q = operand(call.q[strip.place], dtype, dead)
    return by_kv_head(q if call.raw_scores else q * call.score_scale, call.k.shape[1])


def bias_tile(bias: Tensor, strip: Strip, tile: Tile) -> Tensor:
    parts = (*strip.place, tile.keys)
    return bias[tuple(slice(None) if size == 1 else part for size, part in zip(bias.shape, parts, strict=True))]


def table_index(call: Call, strip: Strip, tile: Tile) -> Tensor:
    assert call.table is not None and call.q_index is not None and call.k_index is not None
    return (call.q_index[strip.queries, None].long() + call.k_index[tile.keys]).clamp_(0, call.table.shape[1] - 1)


def logits(call: Call, q: Tensor, k: Tensor, strip: Strip, tile: Tile) -> tuple[Tensor, Tensor | None]:
    """Scores `[rows, Hq, queries, keys]`, `-inf` where hidden; and, with a softcap, the tanh that it took."""
    scores = (k @ q.mT).mT.contiguous() if q.shape[2] <= _FEW_ROWS else q @ k.mT
    scores = scores.view(k.shape[0], call.q.shape[1], -1, k.shape[2])
    squashed = None
    if call.softcap is not None:
        squashed = scores.div_(call.softcap).tanh_()
        scores = squashed * call.softcap
    terms = [] if call.bias is None else [bias_tile(call.bias, strip, tile)]
    if call.table is not None:
        terms.append(call.table[:, table_index(call, strip, tile)])
    for term in terms:
        scores += term.masked_fill(term < hides_below(term.dtype), -torch.inf)
    if tile.allowed is not None:
        scores[..., tile.tested].masked_fill_(~tile.allowed, -torch.inf)
    return scores, squashed


def exponentiate(call: Call, scores: Tensor, row_max: Tensor) -> Tensor:
    """The weights relative to `row_max`, in place. `exp2` has no slow path for `-inf`, which `exp` has on x86."""
    return scores.sub_(row_max).mul_(to_logit(call) * LOG2_E).exp2_()


def dropout_factors(call: Call, strip: Strip, tile: Tile, dtype: torch.dtype) -> Tensor:
    assert call.seed is not None
    heads, q_len = call.q.shape[1:3]
    parts = (strip.rows, slice(0, heads), strip.queries, tile.keys)
    b, h, i, j = (torch.arange(part.start, part.stop, device=call.q.device) for part in parts)
    row = ((b[:, None] * heads + h)[..., None] * q_len + i)[..., None]
    return dropout.kept(call.seed, row, j, call.dropout_p).to(dtype).mul_(dropout.keep_scale(call.dropout_p))
