"""Hands calls with no mask, or a plain causal one, to torch's fused CPU kernel, which tiles cannot beat there."""

import torch
from torch import Tensor

from attnmask.core.call import LOG2_E, LOG2_SUM, LSE, ROW_MAX, Call, Outputs, Saved, new_outputs
from attnmask.core.plan import HI, LO, TAG
from attnmask.core.residual import residual_of, restored

# That kernel recomputes weights from one rounded LSE. Beyond this size, the tiles' separate maximum and sum are needed.
_LARGEST_LSE = 32.0
_FEWEST_KEYS = 128


def _is_causal(call: Call) -> bool | None:
    """The kernel's `is_causal` for this call, or None if it does not serve it."""
    q, k, v = call[:3]
    kv_len = k.shape[2]
    plain = call.raw_scores and call.sinks is None and call.seed is None and q.shape[3] == v.shape[3]
    if not (plain and q.is_cpu and q.numel() and kv_len >= _FEWEST_KEYS and all(map(_has_whole_rows, call[:3]))):
        return None
    if call.queries is None:
        return False
    if call.queries.shape[2] > TAG or call.queries[:, :, LO].any():
        return None
    ends = call.queries[:, :, HI]
    if (ends == kv_len).all():
        return False
    return True if q.shape[2] == kv_len and (ends == torch.arange(1, kv_len + 1, device="cpu")).all() else None


def _has_whole_rows(x: Tensor) -> bool:
    return x.stride(3) == 1 and x.stride(2) >= x.shape[3]


def _is_moderate(lse: Tensor) -> bool:
    return bool(lse.abs().max() <= _LARGEST_LSE)


def forward(call: Call) -> Outputs | None:
    if (causal := _is_causal(call)) is None:
        return None
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    out, stats, residual = new_outputs(call)
    # In 16 bits its backward pass would use the rounded output, so training runs in fp32.
    qkv = [x.float() if residual.numel() else x for x in call[:3]]
    result, lse = kernel(*qkv, is_causal=causal, scale=call.scale)
    if not _is_moderate(lse):
        return None
    # Any split of the LSE will do but a LOG2_SUM of 0, which says that one key has all the weight.
    stats[:, :, LSE], stats[:, :, ROW_MAX], stats[:, :, LOG2_SUM] = lse, (lse - 1 / LOG2_E) / call.score_scale, 1
    out = _laid_out_like(out, result)
    return out, stats, residual.copy_(residual_of(result, out)) if residual.numel() else residual


def backward(call: Call, saved: Saved) -> list[Tensor] | None:
    """dq, dk and dv."""
    lse = saved.stats[:, :, LSE]
    if saved.grad_lse is not None or (causal := _is_causal(call)) is None or not _is_moderate(lse):
        return None
    out = restored(saved.out, saved.residual)
    grad_out, *qkv = (x.to(out.dtype) for x in (saved.grad_out, *call[:3]))
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    gradients = kernel(
        grad_out, *qkv, out if _has_whole_rows(out) else out.contiguous(), lse, 0.0, causal, scale=call.scale
    )
    return [_laid_out_like(torch.empty_like(x), gradient) for x, gradient in zip(call[:3], gradients, strict=True)]


def _laid_out_like(wanted: Tensor, result: Tensor) -> Tensor:
    return result if (result.stride(), result.dtype) == (wanted.stride(), wanted.dtype) else wanted.copy_(result)
