"""Says FlashAttention's options and layouts in `attention`'s terms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnmask.bias import RelativeBias
from attnmask.core import gpu
from attnmask.core.errors import require_tensor
from attnmask.functional import attention
from attnmask.mask import Mask
from attnmask.varlen import offsets_with_gaps, sequence_of_each

_HOPPER = 90


class Options(NamedTuple):
    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: Sequence[int]
    softcap: float
    alibi_slopes: Tensor | None
    deterministic: bool
    return_lse: bool

    @property
    def window(self) -> tuple[int | None, int | None]:
        """With `causal` as a right bound of 0."""
        if not isinstance(self.window_size, (tuple, list)) or len(self.window_size) != 2:
            raise TypeError(f"window_size must be (left, right), with -1 for no bound, got {self.window_size!r}.")
        left, right = (None if bound is None or bound < 0 else bound for bound in self.window_size)
        return left, 0 if self.causal else right


def attend_batch(
    q: Tensor, k: Tensor, v: Tensor, options: Options, first: Tensor | None = None, filled: Tensor | None = None
) -> tuple[Tensor, Any]:
    """For `[B, L, H, D]`, of whose keys each row uses those from `first` to `filled`. The LSE is None unless wanted."""
    (batch, q_len), kv_len = q.shape[:2], k.shape[1]
    slopes, bias = _slopes(options, q, batch), None
    if slopes is not None:
        if slopes.dim() == 2 or filled is not None:
            return _attend_end_to_end(q, k, v, options, first, filled)
        bias = RelativeBias.alibi(slopes, q_len, kv_len)
    rules: dict[str, Any] = {"kv_lengths": filled, "window": None if options.window == (None, None) else options.window}
    if first is not None:
        rules["key_mask"] = torch.arange(kv_len, device=q.device) >= first[:, None]
    return _attend(q, k, v, options, bias=bias, **rules)


def _attend_end_to_end(
    q: Tensor, k: Tensor, v: Tensor, options: Options, first: Tensor | None, filled: Tensor | None
) -> tuple[Tensor, Any]:
    """A RelativeBias is the same for all rows, so rows that differ in their ALiBi run as sequences of one row."""
    (batch, q_len), kv_len = q.shape[:2], k.shape[1]
    if k.shape[0] != batch or v.shape[:2] != k.shape[:2]:
        raise ValueError(f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)} must agree in batch.")
    row = torch.arange(batch + 1, device=q.device)
    starts = row[:-1] * kv_len
    ends = starts + (kv_len if filled is None else filled)
    keys = starts if first is None else ends.minimum(starts + first.clamp(min=0)), ends
    out, lse = attend_packed(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), row * q_len, keys, options)
    lse = None if lse is None else torch.unflatten(lse, 1, (batch, q_len)).transpose(0, 1).contiguous()
    return torch.unflatten(out, 0, (batch, q_len)), lse


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, keys: Tensor | tuple[Tensor, Tensor], options: Options
) -> tuple[Tensor, Any]:
    """For `[tokens, H, D]`. `keys` is `cu_seqlens_k`, or where each sequence's keys start and end."""
    batch, q_len, kv_len = cu_q.shape[0] - 1, q.shape[0], k.shape[0]
    slopes = _slopes(options, q, batch)
    cu_q, cu_k = (cu_q, keys) if isinstance(keys, Tensor) else offsets_with_gaps(cu_q, *keys)
    mask, bias = Mask.from_cu_seqlens(cu_q, cu_k, q_len, kv_len, window=options.window), None
    if slopes is not None and batch and q_len and kv_len:
        slopes = slopes.expand(batch, -1).repeat_interleave(1 if isinstance(keys, Tensor) else 2, 0)
        bias = _packed_alibi(slopes, cu_q.long(), cu_k.long(), q_len, kv_len)
    out, lse = _attend(q[None], k[None], v[None], options, mask=mask, bias=bias)
    return out.squeeze(0), None if lse is None else lse.squeeze(0)


def _packed_alibi(slopes: Tensor, cu_q: Tensor, cu_k: Tensor, q_len: int, kv_len: int) -> RelativeBias:
    """In the table, each sequence has one entry for each of its queries and keys: enough for all its distances."""
    entry = torch.arange(q_len + kv_len, device=slopes.device)
    owner = sequence_of_each(cu_q + cu_k, entry)
    distance = cu_q[owner] + cu_k[owner + 1] - 1 - entry
    sequence = sequence_of_each(cu_q, entry[:q_len])
    backwards = cu_q[sequence] + cu_q[sequence + 1] - 1 - entry[:q_len]
    table = slopes.T.index_select(1, owner) * -distance.abs()
    return RelativeBias(table, backwards.clamp(0, q_len - 1), entry[:kv_len])


def _slopes(options: Options, q: Tensor, batch: int) -> Tensor | None:
    slopes, heads = options.alibi_slopes, q.shape[-2]
    if slopes is None:
        return None
    require_tensor("alibi_slopes", slopes)
    if (slopes.shape != (heads,) and slopes.shape != (batch, heads)) or slopes.device != q.device:
        raise ValueError(
            f"alibi_slopes must be [{heads}] or [{batch}, {heads}] on {q.device}, got {list(slopes.shape)} on "
            f"{slopes.device}."
        )
    return slopes.detach().to(torch.promote_types(q.dtype, torch.float32))


def _attend(q: Tensor, k: Tensor, v: Tensor, options: Options, **keywords: Any) -> tuple[Tensor, Any]:
    if options.return_lse and options.dropout_p > 0:
        raise NotImplementedError(
            "return_attn_probs with dropout_p above 0 asks for the dropped weights, which attnmask never stores. "
            "For the LSE alone, call attnmask.attention with return_lse=True."
        )
    results = attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        scale=options.softmax_scale,
        softcap=None if options.softcap is None or options.softcap <= 0 else options.softcap,
        dropout_p=options.dropout_p,
        return_lse=options.return_lse,
        backend=_repeatable_backend(q) if options.deterministic else None,
        **keywords,
    )
    out, lse = results if options.return_lse else (results, None)
    return out.transpose(1, 2), lse


def _repeatable_backend(q: Tensor) -> str | None:
    """With no learned bias, only the Hopper kernels sum in an order that varies."""
    found = gpu.driver.find(q.device)
    return "triton" if found is not None and found.capability == _HOPPER and q.dtype != torch.float64 else None
