"""The forward and backward passes, one tile at a time, in fp32 or wider."""

import torch
from torch import Tensor

from attnmask.call import LOG2_E, LOG2_SUM, LSE, TOP, Call, Gradients, Needs, Saved, new_outputs
from attnmask.torch_backend import scores
from attnmask.torch_backend.scores import by_kv_head, operand
from attnmask.torch_backend.tiles import Strip, strips, tiles


def forward(call: Call) -> tuple[Tensor, Tensor]:
    out, stats = new_outputs(call.q, call.v)
    out.zero_()
    top, total = stats.new_zeros((2, *call.q.shape[:3], 1))
    with torch._C._DisableAutocast():
        for strip in strips(call):
            if (result := _forward_strip(call, strip, stats.dtype)) is not None:
                weighted, top[strip.index], total[strip.index] = result
                out[strip.index] = weighted.mul_(_normaliser(call, *result[1:]))
    log_sum = _log_sum(call, top, total)
    empty = total == 0
    lse = (top + log_sum).masked_fill_(empty, -torch.inf)
    if call.sinks is not None:
        lse = torch.logaddexp(top + total.log(), call.sinks[:, None, None])
    stats[:, :, LSE], stats[:, :, TOP] = lse[..., 0], top.masked_fill_(empty, 0)[..., 0]
    stats[:, :, LOG2_SUM] = (log_sum * LOG2_E).masked_fill_(empty, torch.inf)[..., 0]
    return out, stats


def _log_sum(call: Call, top: Tensor, total: Tensor) -> Tensor:
    return total.log() if call.sinks is None else torch.logaddexp(total.log(), call.sinks[:, None, None] - top)


def _normaliser(call: Call, top: Tensor, total: Tensor) -> Tensor:
    with_sink = total if call.sinks is None else total + (call.sinks[:, None, None] - top).exp()
    return with_sink.reciprocal().masked_fill_(total == 0, 0)


def _forward_strip(call: Call, strip: Strip, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor] | None:
    """The values weighted by `exp(logit - top)`, `top`, and the sum of those weights."""
    kv_heads, running = call.k.shape[1], None
    q = by_kv_head(operand(call.q[strip.index], dtype, strip.dead_queries()) * call.score_scale, kv_heads)
    for tile in tiles(strip, kv_heads):
        k, v = (operand(x[strip.rows, :, tile.keys], dtype, tile.unseen) for x in (call.k, call.v))
        logits, _ = scores.logits(call, q, k, strip, tile)
        top = logits.amax(3, keepdim=True).clamp_min_(torch.finfo(dtype).min if running is None else running[1])
        weights = scores.exponentiate(logits, top)
        total = weights.sum(3, keepdim=True)
        if call.seed is not None:
            weights *= scores.dropout_factors(call, strip, tile, dtype)
        weighted = (by_kv_head(weights, kv_heads) @ v).view(*weights.shape[:3], -1)
        if running is not None:
            shrink = scores.exponentiate(running[1], top)
            weighted.addcmul_(running[0], shrink)
            total.addcmul_(running[2], shrink)
        running = weighted, top, total
    return running


def backward(call: Call, saved: Saved, needs: Needs) -> Gradients:
    wide = saved.stats.dtype
    with torch._C._DisableAutocast():
        delta = (saved.out.to(wide) * saved.grad_out).sum(3)
        delta.masked_fill_(saved.stats[:, :, LOG2_SUM] == 0, 0)
        if saved.grad_lse is not None:
            delta -= saved.grad_lse
        sums = Gradients(
            delta,
            *(torch.zeros_like(x, dtype=wide) if needed else None for x, needed in zip(call[:3], needs, strict=False)),
            *(
                x.new_zeros(x.shape, dtype=wide) if x is not None and needed else None
                for x, needed in ((call.bias, needs.bias), (call.table, needs.table))
            ),
        )
        if any(needs[:5]):
            for strip in strips(call):
                _backward_strip(call, saved, strip, sums)
    return Gradients(delta, *(None if x is None else x.to(like.dtype) for x, like in zip(sums[1:], call, strict=False)))


def _backward_strip(call: Call, saved: Saved, strip: Strip, sums: Gradients) -> None:
    kv_heads, dtype, dead = call.k.shape[1], saved.stats.dtype, strip.dead_queries()
    stats = saved.stats[strip.rows, :, :, strip.queries, None]
    # Dividing these two by the softmax's denominator spares dividing every weight.
    share = stats[:, :, LOG2_SUM].neg().exp2_()
    delta = (sums.delta[strip.index][..., None] * share).masked_fill_(share == 0, 0)
    grad_out = by_kv_head(operand(saved.grad_out[strip.index], dtype, dead) * share, kv_heads)
    spread_grad_out = grad_out * by_kv_head(stats[:, :, LOG2_SUM] != 0, kv_heads)
    q = by_kv_head(operand(call.q[strip.index], dtype, dead) * call.score_scale, kv_heads)
    for tile in tiles(strip, kv_heads):
        at_keys = strip.rows, slice(None), tile.keys
        k = operand(call.k[at_keys], dtype, tile.unseen)
        logits, squashed = scores.logits(call, q, k, strip, tile)
        weights = scores.exponentiate(logits, stats[:, :, TOP])
        factors = None if call.seed is None else scores.dropout_factors(call, strip, tile, dtype)
        if sums.v is not None:
            sums.v[at_keys].add_(by_kv_head(weights if factors is None else weights * factors, kv_heads).mT @ grad_out)
        if all(x is None for x in (sums.q, sums.k, sums.bias, sums.table)):
            continue
        grad = (spread_grad_out @ operand(call.v[at_keys], dtype, tile.unseen).mT).view_as(weights)
        grad = (grad if factors is None else grad.mul_(factors)).sub_(delta).mul_(weights)
        if sums.bias is not None:
            part = scores.bias_tile(sums.bias, strip, tile)
            part += grad.sum_to_size(part.shape)
        if sums.table is not None:
            by_head = grad.sum_to_size(len(sums.table), *grad.shape[2:]).flatten(1)
            sums.table.index_add_(1, scores.table_index(call, strip, tile).flatten(), by_head)
        if squashed is not None:
            grad *= 1 - squashed.square_()
        if sums.q is not None:
            sums.q[strip.index].add_((by_kv_head(grad, kv_heads) @ k).view(*grad.shape[:3], -1), alpha=call.score_scale)
        if sums.k is not None:
            sums.k[at_keys].add_(by_kv_head(grad, kv_heads).mT @ q)
