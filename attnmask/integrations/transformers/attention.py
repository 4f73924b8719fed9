"""The attention function that transformers calls in each layer."""

import functools
import inspect
from typing import Any, cast

from torch import Tensor, nn
from transformers import PreTrainedModel

from attnmask.functional import attention
from attnmask.integrations.methods import uses
from attnmask.integrations.transformers.masks import PlannedMask, plan_tensor
from attnmask.mask import Mask

FAMILY = "_attnmask_family"  # on each module of a switched model
PROBE = "_attnmask_probe"  # on each module of a model while it is probed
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
    if isinstance(attention_mask, Tensor):
        attention_mask = plan_tensor(attention_mask)
    mask, bias = attention_mask, position_bias
    if isinstance(mask, PlannedMask):
        if mask.bias is not None:
            bias = mask.bias if bias is None else bias.float() + mask.bias
        mask = mask.mask
    elif mask is None:
        mask = _implied_mask(module, query, key, options)
    if mask is not None and mask.device != query.device:  # a model spread over several devices
        mask = mask.to(query.device)
    sinks = _as_logits(sinks if s_aux is None else s_aux, query)
    if sinks is not None and sinks.dim() > 1:
        raise ValueError(f"attnmask serves one sink for each head, and this model has {list(sinks.shape)}.")
    probe, bias = getattr(module, PROBE, None), _as_logits(bias, query)
    run: Any = attention if probe is None else functools.partial(probe.attend, module)
    out = run(query, key, value, mask, bias=bias, scale=scaling, softcap=softcap, sinks=sinks, dropout_p=dropout)
    return out.transpose(1, 2).contiguous(), None


def attention_layers(model: nn.Module) -> set[nn.Module]:
    """The modules that look their attention up by the name in their config."""
    return {module for module in model.modules() if _calls_interface(cast(Any, type(module)))}


@functools.cache
def _calls_interface(cls: Any) -> bool:
    classes = [x for x in cls.__mro__ if issubclass(x, nn.Module) and x not in (nn.Module, PreTrainedModel)]
    return any(uses(f, "ALL_ATTENTION_FUNCTIONS") for x in classes for f in vars(x).values() if inspect.isfunction(f))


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
