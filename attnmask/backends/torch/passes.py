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
    Call,
    Gradients,
    Needs,
    Outputs,
    Saved,
    new_outputs,
)
from attnmask.core.residual import residual_of, restored

_FEW_ELEMENTS = 2**15  # a product of these takes about as long as calling it


def forward(call: Call) -> Outputs:
    out, stats, residual = new_outputs(call)
    out.zero_()
    residual.zero_()
    row_max, row_sum = stats.new_zeros((2, *call.q.shape[:3], 1))
    for strip in strips(call):
        if (result := _forward_strip(call, strip, stats.dtype)) is not None:
            acc, row_max[strip.place], row_sum[strip.place] = result
            out[strip.place] = acc.mul_(_normaliser(call, *result[1:]))
            if residual.numel():
                residual[strip.place] = residual_of(acc, out[strip.place])
    empty, log_sum = row_sum == 0, _widest(row_sum).log()
    peak = _widest(row_max.masked_fill_(empty, 0)) * scores.to_logit(call)
    lse = peak + log_sum
    if call.sinks is not None:
        sinks = _widest(call.sinks[:, None, None])
        lse, log_sum = torch.logaddexp(lse, sinks), torch.logaddexp(log_sum, sinks - peak)
    for row, values in {
        LSE: lse,
        ROW_MAX: row_max,
        LOG2_SUM: (log_sum * LOG2_E).masked_fill_(empty, torch.inf),
    }.items():
        stats[:, :, row] = values[..., 0]
    return out, stats, residual


def _widest(x: Tensor) -> Tensor:
    """For what is small, and either passes its error to a whole row or adds up many terms one by one."""
    return x.double() if x.is_cpu or x.is_cuda else x


def _normaliser(call: Call, row_max: Tensor, row_sum: Tensor) -> Tensor:
    sink = 0 if call.sinks is None else (call.sinks[:, None, None] - _widest(row_max) * scores.to_logit(call)).exp()
    return (row_sum + sink).reciprocal().to(row_sum.dtype).masked_fill_(row_sum == 0, 0)


def _forward_strip(call: Call, strip: Strip, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor] | None:
    """The values weighted by `exp(logit - row_max)`, `row_max`, and the sum of those weights."""
    kv_heads, running = call.k.shape[1], None
    q = scores.queries(call, strip, dtype, strip.dead_queries())
    for tile in tiles(strip, kv_heads):
        k = call.k[strip.rows, :, tile.keys].to(dtype)  # its NaN reaches only scores that are then hidden
        logits, _ = scores.logits(call, q, k, strip, tile)
        row_max = logits.amax(3, keepdim=True).clamp_min_(torch.finfo(dtype).min if running is None else running[1])
        weights = scores.exponentiate(call, logits, row_max)
        row_sum = weights.sum(3, keepdim=True)
        if call.seed is not None:
            weights *= scores.dropout_factors(call, strip, tile, dtype)
        v = operand(call.v[strip.rows, :, tile.keys], dtype, tile.unseen)
        acc = (by_kv_head(weights, kv_heads) @ v).view(*weights.shape[:3], -1)
        if running is not None:
            rescale = scores.exponentiate(call, running[1], row_max)
            acc.addcmul_(running[0], rescale)
            row_sum.addcmul_(running[2], rescale)
        running = acc, row_max, row_sum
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
    dq, dk, dv = (
        torch.zeros_like(x, dtype=wide) if needed else None for x, needed in zip(call[:3], needs[:3], strict=True)
    )
    bias = None if call.bias is None or not needs.bias else call.bias.new_zeros(call.bias.shape, dtype=wide)
    table = (
        None if call.table is None or not needs.table else _widest(call.table.new_zeros(call.table.shape, dtype=wide))
    )
    sums = Gradients(delta, dq, dk, dv, bias, table)
    for strip in strips(call) if any(x is not None for x in sums[1:]) else ():
        _backward_strip(call, saved, strip, delta[strip.place], sums)
    inputs: tuple[Any, ...] = call[:5]
    return Gradients(delta, *(x if x is None else x.to(like.dtype) for x, like in zip(sums[1:], inputs, strict=True)))


def _cancelling_product(a: Tensor, b: Tensor) -> Tensor:
    """Most of `grad_out . v` cancels against delta, but not its rounding, which few pairs do not average out."""
    return a @ b if a.numel() + b.numel() > _FEW_ELEMENTS else (_widest(a) @ _widest(b)).to(a.dtype)


def _backward_strip(call: Call, saved: Saved, strip: Strip, delta: Tensor, sums: Gradients) -> None:
    kv_heads, dtype, dead = call.k.shape[1], saved.stats.dtype, strip.dead_queries()
    stats = saved.stats[strip.rows, :, :, strip.queries, None]
    # Dividing these two by the softmax's denominator spares dividing every weight.
    inverse_sum = _widest(stats[:, :, LOG2_SUM]).neg().exp2_().to(dtype)
    delta = (delta[..., None] * inverse_sum).masked_fill_(inverse_sum == 0, 0)
    to_lse = (
        0
        if saved.grad_lse is None
        else (saved.grad_lse[strip.place][..., None] * inverse_sum).masked_fill_(inverse_sum == 0, 0)
    )
    grad_out = by_kv_head(operand(saved.grad_out[strip.place], dtype, dead) * inverse_sum, kv_heads)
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
        grad = _cancelling_product(spread_grad_out, operand(call.v[at_keys], dtype, tile.unseen).mT).view_as(weights)
        if factors is not None:
            grad *= factors
        if strip.end - strip.start <= strip.width:  # delta from these very products, so that their rounding cancels
            grad *= weights
            grad.addcmul_(weights, (grad.sum(3, keepdim=True) * inverse_sum).sub_(to_lse), value=-1)
        else:
            grad.sub_(delta).mul_(weights)
        if sums.bias is not None:
            part = scores.bias_tile(sums.bias, strip, tile)
            part += grad.sum_to_size(part.shape)
        if sums.table is not None:
            by_head = grad.sum_to_size(len(sums.table), *grad.shape[2:]).flatten(1)
            sums.table.index_add_(1, scores.table_index(call, strip, tile).flatten(), by_head.to(sums.table.dtype))
        if squashed is not None:
            grad *= 1 - squashed.square_()
        if sums.q is not None:
            sums.q[strip.place].add_((by_kv_head(grad, kv_heads) @ k).view(*grad.shape[:3], -1), alpha=call.score_scale)
        if sums.k is not None:
            sums.k[at_keys].add_(by_kv_head(grad, kv_heads).mT @ q, alpha=scores.to_logit(call))
