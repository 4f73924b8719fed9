"""`varlen_attention`: packed `[tokens, heads, head size]` tensors, with FlashAttention's conventions."""

from typing import Any

from torch import Tensor

from attnmask.bias import Bias
from attnmask.core.errors import require_tensor
from attnmask.functional import attention
from attnmask.mask import Mask
from attnmask.mask.keywords import Window


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    bias: Bias = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention within each of the sequences that `cu_seqlens_q` and `cu_seqlens_k`, `[sequences + 1]`, delimit.

    `causal` and `window` align each sequence's last query with its last key, and a window bound of -1 is none.
    Tokens outside every sequence give zeros. The other options are `attention`'s.

    Returns:
        `[Tq, Hq, Dv]`, and with `return_lse` also the LSE, `[Hq, Tq]`, of which `merge` takes the transpose.
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        require_tensor(name, x)
        if x.dim() != 3:
            raise ValueError(
                f"{name} must be [tokens, heads, head size], got shape {list(x.shape)}. For a batch, use attention."
            )
    if isinstance(window, (tuple, list)):
        window = [None if bound == -1 else bound for bound in window]
    mask = Mask.from_cu_seqlens(cu_seqlens_q, cu_seqlens_k, q.shape[0], k.shape[0], causal=causal, window=window)
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    options: dict[str, Any] = {"bias": bias, "scale": scale, "softcap": softcap, "sinks": sinks}
    options |= {"dropout_p": dropout_p, "backend": backend}
    if not return_lse:
        return attention(q, k, v, mask, **options).squeeze(0).transpose(0, 1)
    out, lse = attention(q, k, v, mask, return_lse=True, **options)
    return out.squeeze(0).transpose(0, 1), lse.squeeze(0)
