"""Checks of a call's tensors and options. They run before any launch, and under tracing too."""

import torch
from torch import Tensor

from attnmask.core.errors import require_tensor

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LARGEST = 2.0**127


def check_qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the three as autocast, if it is on, would hand them to SDPA."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor) or x.dim() != 4 or x.is_nested:
            require_tensor(name, x)
            got = "a nested tensor" if x.is_nested else f"shape {list(x.shape)}"
            raise ValueError(
                f"{name} must be [batch, heads, length, head size], got {got}. "
                "For packed [tokens, heads, head size], use varlen_attention."
            )
    batch, heads, _, dim = q.shape
    k_batch, kv_heads, kv_len, k_dim = k.shape
    v_batch, v_heads, v_len, v_dim = v.shape
    if k_batch != batch or k_dim != dim:
        raise ValueError(f"q {list(q.shape)} and k {list(k.shape)} must agree in batch and head size.")
    if v_batch != batch or v_heads != kv_heads or v_len != kv_len:
        raise ValueError(f"k {list(k.shape)} and v {list(v.shape)} must agree in batch, heads and length.")
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads != 0):
        raise ValueError(
            f"The {heads} heads of q {list(q.shape)} are no multiple of the {kv_heads} of k {list(k.shape)}. "
            "If these are [batch, length, heads, head size], pass .transpose(1, 2)."
        )
    if dim == 0 or v_dim == 0:
        raise ValueError(f"A head size must be 1 or more, got {dim} for q and k and {v_dim} for v.")
    device = q.device
    if k.device != device or v.device != device:
        raise ValueError(f"q, k and v must share a device, got {device}, {k.device} and {v.device}.")
    if _autocasting(q):
        low = torch.get_autocast_dtype(device.type)
        q, k, v = (x.to(low) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v))
    dtype = q.dtype
    if k.dtype != dtype or v.dtype != dtype or dtype not in _DTYPES:
        raise TypeError(
            f"q, k and v must share one of fp16, bf16, fp32 and fp64, got {dtype}, {k.dtype} and {v.dtype}. "
            "Cast them, or call under torch.autocast."
        )
    return q, k, v


def check_sinks(sinks: Tensor, q: Tensor) -> None:
    check_logits("sinks", sinks, q)
    if sinks.dim() != 1 or sinks.shape[0] != q.shape[1]:
        raise ValueError(f"sinks must be [{q.shape[1]}], one logit for each query head, got {list(sinks.shape)}.")


def check_options(scale: float | None, softcap: float | None, dropout_p: float) -> None:
    for name, value in (("scale", scale), ("softcap", softcap), ("dropout_p", dropout_p)):
        if isinstance(value, Tensor):
            raise TypeError(f"{name} must be a number, not a tensor. To learn a scale, multiply q by it.")
    if scale is not None and not -_LARGEST < scale < _LARGEST:
        raise ValueError(f"scale must be finite in fp32, got {scale}.")
    if softcap is not None and not 0 < softcap < _LARGEST:
        raise ValueError(f"softcap must be positive and finite in fp32, got {softcap}. For no cap, pass None.")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must lie between 0 and 1, got {dropout_p}.")


def _autocasting(q: Tensor) -> bool:
    # The quick test of all devices at once leaves out MPS.
    maybe = torch._C._is_any_autocast_enabled() or q.is_mps
    return maybe and not q.is_meta and torch.is_autocast_enabled(q.device.type)


def check_logits(name: str, logits: Tensor, q: Tensor) -> None:
    """Autocast leaves these alone: a cast would move the value below which a bias hides a pair."""
    require_tensor(name, logits)
    if logits.dtype not in (q.dtype, torch.float32) and not (logits.dtype in _DTYPES[:2] and _autocasting(q)):
        fix = "Pass a bool mask as mask=." if logits.dtype == torch.bool else "Cast it with .float()."
        raise TypeError(f"{name} must be fp32 or q's {q.dtype}, got {logits.dtype}. {fix}")
    if logits.device != q.device:
        raise ValueError(f"{name} is on {logits.device} but q is on {q.device}. Move it with .to().")
