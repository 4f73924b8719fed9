"""The attention function that transformers calls in each layer."""

from typing import Any

import torch
from torch import Tensor, nn

from attnmask.core.call import hides_below
from attnmask.core.errors import require_4d
from attnmask.functional import attention
from attnmask.integrations.transformers_masks import PlannedMask
from attnmask.integrations.transformers_models import FAMILY
from attnmask.integrations.transformers_packing import running
from attnmask.mask import Mask

UNSERVED = {
    "output_attentions": "attnmask never forms the attention weights, so output_attentions needs eager attention.",
    "indices": "attnmask does not serve attention over keys that an indexer selects.",
    "block_indices": "attnmask does not serve attention over blocks that an indexer selects.",
}


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: PlannedMask | Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """`options` also holds whatever else the model was called with, such as `use_cache`."""
    if getattr(module, FAMILY, None) is None:
        raise RuntimeError(
            f"This {type(module).__name__} was switched through its config alone, where packed ids would be read as "
            "a plain mask. Call attnmask.enable(model)."
        )
    for name, message in UNSERVED.items():
        if options.get(name) is not None and options[name] is not False:
            raise ValueError(message)
    bias = _as_logits(position_bias, query)
    if attention_mask is None:
        mask = _implied_mask(module, query, key, options)
    elif isinstance(attention_mask, Tensor):
        dense = None if running.scope is None else running.scope.dense
        planned_ahead = dense is not None and dense[0] is attention_mask and dense[1].device == query.device
        mask = dense[1] if dense is not None and planned_ahead else plan_tensor(attention_mask)
        if attention_mask.is_floating_point():
            added = _as_logits(attention_mask, query)
            bias = added if bias is None else bias + attention_mask
    else:
        mask = attention_mask.mask if isinstance(attention_mask, PlannedMask) else attention_mask
    if mask is not None and mask.device != query.device:  # a model spread over several devices
        mask = mask.to(query.device)
    sinks = _as_logits(sinks if s_aux is None else s_aux, query)
    if sinks is not None and sinks.dim() > 1:
        raise ValueError(f"attnmask serves one sink for each head, and this model has {list(sinks.shape)}.")
    out = attention(query, key, value, mask, bias=bias, scale=scaling, softcap=softcap, sinks=sinks, dropout_p=dropout)
    return out.transpose(1, 2).contiguous(), None


def plan_tensor(mask: Tensor) -> Mask:
    """The pairs that a bool or additive 4D mask keeps."""
    require_4d("attention_mask", mask)
    if mask.is_floating_point():
        return Mask.from_dense(~(mask.detach() < hides_below(mask.dtype)))
    if mask.dtype != torch.bool:
        raise TypeError(f"A 4D attention_mask must be bool or additive, got {mask.dtype}. For 0 and 1, use .bool().")
    return Mask.from_dense(mask)


def _as_logits(logits: Tensor | None, query: Tensor) -> Tensor | None:
    return logits if logits is None or logits.dtype == query.dtype else logits.float()


def _implied_mask(module: nn.Module, query: Tensor, key: Tensor, options: dict[str, Any]) -> Mask | None:
    """With a mask, these arguments only repeat what it says. Without one, they are all there is."""
    q_len, kv_len = query.shape[2], key.shape[2]
    causal = bool(getattr(module, "is_causal", False) if options.get("is_causal") is None else options["is_causal"])
    size = options.get("sliding_window")
    window = None if size is None else (size - 1, size - 1)
    if options.get("cu_seq_lens_q") is not None:
        offsets = options["cu_seq_lens_q"], options["cu_seq_lens_k"]
        return Mask.from_cu_seqlens(*offsets, q_len, kv_len, causal=causal, window=window)
    if window is None and (not causal or q_len == 1):
        return None
    q_offset = None if q_len == 1 else 0  # as for SDPA, further keys are a static cache's empty slots
    return Mask(causal=causal, window=window, q_offset=q_offset, q_len=q_len, kv_len=kv_len, device=query.device)
