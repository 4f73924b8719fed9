"""The score pipeline on one tile, shared by both passes."""

import torch
from torch import Tensor

from attnmask import dropout
from attnmask.call import LOG2_E, Call, hides_below
from attnmask.torch_backend.tiles import Strip, Tile


def operand(x: Tensor, dtype: torch.dtype, garbage: Tensor | None) -> Tensor:
    """`x` widened, with zeros for tokens that may hold NaN: a zero weight would not cancel it."""
    return x.to(dtype) if garbage is None else x.to(dtype).masked_fill(garbage, 0)


def by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    """`[B, Hq, L, n]` as `[B, Hkv, group * L, n]`, so that one product serves a whole group of heads."""
    return x.reshape(x.shape[0], kv_heads, -1, x.shape[3])


def per_logit(call: Call) -> float:
    """Scores, and TOP, count powers of two where nothing is added to them, which saves a pass over each tile."""
    return LOG2_E if call.raw_scores else 1.0


def q_factor(call: Call) -> float:
    return call.score_scale * per_logit(call)


def bias_tile(bias: Tensor, strip: Strip, tile: Tile) -> Tensor:
    parts = (*strip.place, tile.keys)
    return bias[tuple(slice(None) if size == 1 else part for size, part in zip(bias.shape, parts, strict=True))]


def table_index(call: Call, strip: Strip, tile: Tile) -> Tensor:
    assert call.table is not None and call.q_index is not None and call.k_index is not None
    return (call.q_index[strip.queries, None].long() + call.k_index[tile.keys]).clamp_(0, call.table.shape[1] - 1)


def logits(call: Call, scaled_q: Tensor, k: Tensor, strip: Strip, tile: Tile) -> tuple[Tensor, Tensor | None]:
    """Scores `[rows, Hq, queries, keys]`, `-inf` where hidden; and, with a softcap, the tanh that it took."""
    scores = (scaled_q @ k.mT).view(k.shape[0], call.q.shape[1], -1, k.shape[2])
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


def exponentiate(call: Call, scores: Tensor, top: Tensor) -> Tensor:
    """The weights relative to `top`, in place. `exp2` has no slow path for `-inf`, which `exp` has on x86."""
    scores -= top
    return (scores if call.raw_scores else scores.mul_(LOG2_E)).exp2_()


def dropout_factors(call: Call, strip: Strip, tile: Tile, dtype: torch.dtype) -> Tensor:
    assert call.seed is not None
    heads, q_len = call.q.shape[1:3]
    parts = (strip.rows, slice(0, heads), strip.queries, tile.keys)
    b, h, i, j = (torch.arange(part.start, part.stop, device=call.q.device) for part in parts)
    row = ((b[:, None] * heads + h)[..., None] * q_len + i)[..., None]
    return dropout.kept(call.seed, row, j, call.dropout_p).to(dtype).mul_(dropout.keep_scale(call.dropout_p))
