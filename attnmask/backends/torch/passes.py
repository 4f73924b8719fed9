"""The forward and backward passes, one tile at a time, in fp32 or wider."""

from typing import Any

import torch
from torch import Tensor

from attnmask.backends.torch import scores
from attnmask.backends.torch.scores import by_kv_head, operand
from attnmask.backends.torch.tiles import Strip, strips, tiles
from attnmask.core.call import (
    LOG2_E,
    LOG2_SUM,
    LSE,
    ROW_MAX,
    STAT_ROWS,
    Call,
    Gradients,
    Needs,
    Outputs,
    Saved,
    new_outputs,
)
from attnmask.core.residual import residual_of, restored


def forward(call: Call) -> Outputs:
    out, stats, residual = new_outputs(call)
    out.zero_()
    residual.zero_()
    top, total = stats.new_zeros((2, *call.q.shape[:3], 1))
    for strip in strips(call):
        if (result := _forward_strip(call, strip, stats.dtype)) is not None:
            weighted, top[strip.place], total[strip.place] = result
            out[strip.place] = weighted.mul_(_normaliser(call, *result[1:]))
            if residual.numel():
                residual[strip.place] = residual_of(weighted, out[strip.place])
    empty, log_sum = total == 0, total.log()
    peak = top.masked_fill_(empty, 0) * scores.to_logit(call)
    lse = peak + log_sum
    if call.sinks is not None:
        sinks = call.sinks[:, None, None]
        lse, log_sum = torch.logaddexp(lse, sinks), torch.logaddexp(log_sum, sinks - peak)
    rows = {LSE: lse, ROW_MAX: top, LOG2_SUM: log_sum.mul_(LOG2_E).masked_fill_(empty, torch.inf)}
    torch.stack([rows[row][..., 0] for row in range(STAT_ROWS)], 2, out=stats)
    return out, stats, residual


def _normaliser(call: Call, top: Tensor, total: Tensor) -> Tensor:
    with_sink = total if call.sinks is None else total + (call.sinks[:, None, None] - top * scores.to_logit(call)).exp()
    return with_sink.reciprocal().masked_fill_(total == 0, 0)


def _forward_strip(call: Call, strip: Strip, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor] | None:
    """The values weighted by `exp(logit - top)`, `top`, and the sum of those weights."""
    kv_heads, running = call.k.shape[1], None
    q = scores.queries(call, strip, dtype, strip.dead_queries())
    for tile in tiles(strip, kv_heads):
        k = call.k[strip.rows, :, tile.keys].to(dtype)  # its NaN reaches only scores that are then hidden
        logits, _ = scores.logits(call, q, k, strip, tile)
        top = logits.amax(3, keepdim=True).clamp_min_(torch.finfo(dtype).min if running is None else running[1])
        weights = scores.exponentiate(call, logits, top)
        total = weights.sum(3, keepdim=True)
        if call.seed is not None:
            weights *= scores.dropout_factors(call, strip, tile, dtype)
        v = operand(call.v[strip.rows, :, tile.keys], dtype, tile.unseen)
        weighted = (by_kv_head(weights, kv_heads) @ v).view(*weights.shape[:3], -1)
        if running is not None:
            shrink = scores.exponentiate(call, running[1], top)
            weighted.addcmul_(running[0], shrink)
            total.addcmul_(running[2], shrink)
        running = weighted, top, total
    return running


def backward(call: Call, saved: Saved, needs: Needs) -> Gradients:
    wide = saved.stats.dtype
    delta = (
        (restored(saved.out, saved.residual).to(wide) * saved.grad_out)
        .sum(3)
        .masked_fill_(saved.stats[:, :, LOG2_SUM] == 0, 0)
    )
    if saved.grad_lse is not None:
        delta -= saved.grad_lse
    qkv = (torch.zeros_like(x, dtype=wide) if needed else None for x, needed in zip(call[:3], needs[:3], strict=True))
    terms = (call.bias, needs.bias), (call.table, needs.table)
    sums = Gradients(
        delta, *qkv, *(x.new_zeros(x.shape, dtype=wide) if x is not None and wanted else None for x, wanted in terms)
    )
    for strip in strips(call) if any(x is not None for x in sums[1:]) else ():
        _backward_strip(call, saved, strip, delta[strip.place], sums)
    inputs: tuple[Any, ...] = call[:5]
    return Gradients(delta, *(x if x is None else x.to(like.dtype) for x, like in zip(sums[1:], inputs, strict=True)))


def _backward_strip(call: Call, saved: Saved, strip: Strip, delta: Tensor, sums: Gradients) -> None:
    kv_heads, dtype, dead = call.k.shape[1], saved.stats.dtype, strip.dead_queries()
    stats = saved.stats[strip.rows, :, :, strip.queries, None]
    # Dividing these two by the softmax's denominator spares dividing every weight.
    share = stats[:, :, LOG2_SUM].neg().exp2_()
    delta = (delta[..., None] * share).masked_fill_(share == 0, 0)
    to_lse = (
        0 if saved.grad_lse is None else (saved.grad_lse[strip.place][..., None] * share).masked_fill_(share == 0, 0)
    )
    grad_out = by_kv_head(operand(saved.grad_out[strip.place], dtype, dead) * share, kv_heads)
    spread_grad_out = grad_out * by_kv_head(stats[:, :, LOG2_SUM] != 0, kv_heads)
    q = scores.queries(call, strip, dtype, dead)
    for tile in tiles(strip, kv_heads):
        at_keys = strip.rows, slice(None), tile.keys
        k = operand(call.k[at_keys], dtype, tile.unseen)
        logits, squashed = scores.logits(call, q, k, strip, tile)
        weights = scores.exponentiate(call, logits, stats[:, :, ROW_MAX])
        factors = None if call.seed is None else scores.dropout_factors(call, strip, tile, dtype)
        if sums.v is not None:
            sums.v[at_keys].add_(by_kv_head(weights if factors is None else weights * factors, kv_heads).mT @ grad_out)
        if all(x is None for x in (sums.q, sums.k, sums.bias, sums.table)):
            continue
        grad = (spread_grad_out @ operand(call.v[at_keys], dtype, tile.unseen).mT).view_as(weights)
        if factors is not None:
            grad *= factors
        if strip.end - strip.start <= strip.width:  # delta from these very products, so that their rounding cancels
            grad *= weights
            grad.addcmul_(weights, (grad.sum(3, keepdim=True) * share).sub_(to_lse), value=-1)
        else:
            grad.sub_(delta).mul_(weights)
        if sums.bias is not None:
            part = scores.bias_tile(sums.bias, strip, tile)
            part += grad.sum_to_size(part.shape)
        if sums.table is not None:
            by_head = grad.sum_to_size(len(sums.table), *grad.shape[2:]).flatten(1)
            sums.table.index_add_(1, scores.table_index(call, strip, tile).flatten(), by_head)
        if squashed is not None:
            grad *= 1 - squashed.square_()
        if sums.q is not None:
            sums.q[strip.place].add_((by_kv_head(grad, kv_heads) @ k).view(*grad.shape[:3], -1), alpha=call.score_scale)
        if sums.k is not None:
            sums.k[at_keys].add_(by_kv_head(grad, kv_heads).mT @ q, alpha=scores.to_logit(call))
