"""The `nn.Transformer` stacks and layers: no fused inference kernel bypasses attnmask, and masks are planned once.

torch turns bool masks into float ones before it hands them on. Code that is not torch's still gets them so.
"""

from typing import Any

import torch
from torch import Tensor, nn

from attnmask.integrations.methods import Method, stock_method
from attnmask.integrations.pytorch.detection import is_switched
from attnmask.integrations.pytorch.multihead import AnyMask, additive, as_4d, as_rules
from attnmask.mask import Mask


def encoder_layer(
    stock: Method,
    layer: Any,
    src: Tensor,
    src_mask: AnyMask = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    masks = [src_mask, src_key_padding_mask]
    if not _is_torchs(layer, nn.TransformerEncoderLayer, "_sa_block") or not _is_torchs_attention(layer.self_attn):
        masks = [additive(mask, src.dtype) for mask in masks]
    if layer.norm_first:
        x = src + layer._sa_block(layer.norm1(src), *masks, is_causal=is_causal)
        return x + layer._ff_block(layer.norm2(x))
    x = layer.norm1(src + layer._sa_block(src, *masks, is_causal=is_causal))
    return layer.norm2(x + layer._ff_block(x))


def encoder(
    stock: Method,
    stack: Any,
    src: Tensor,
    mask: AnyMask = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    if src.is_nested:
        return stock(stack, src, mask, src_key_padding_mask, is_causal)
    x, padding = src, src_key_padding_mask
    kept = _tokens_kept_in_inference(stack, src, padding) if mask is None else None
    plain = _has_plain_layers(stack, nn.TransformerEncoderLayer, ["self_attn"])
    if not plain:
        is_causal = _holds_causal(mask) if is_causal is None else is_causal
        mask, padding = additive(mask, src.dtype), additive(padding if kept is None else ~kept, src.dtype)
    elif kept is None:
        mask, padding, is_causal = _planned(stack.layers[0].self_attn, src, src, mask, padding, is_causal)
    else:
        x, mask, padding = src[kept][None], Mask(segment_ids=kept.nonzero()[None, :, 0], causal=bool(is_causal)), None
    for layer in stack.layers:
        x = layer(x, src_mask=mask, src_key_padding_mask=padding, is_causal=is_causal)
    if kept is not None:
        x = x.new_zeros(src.shape).index_put_((kept,), x.squeeze(0) if plain else x[kept])
    return x if stack.norm is None else stack.norm(x)


def decoder(
    stock: Method,
    stack: Any,
    tgt: Tensor,
    memory: Tensor,
    tgt_mask: AnyMask = None,
    memory_mask: AnyMask = None,
    tgt_key_padding_mask: Tensor | None = None,
    memory_key_padding_mask: Tensor | None = None,
    tgt_is_causal: bool | None = None,
    memory_is_causal: bool = False,
) -> Tensor:
    own: Any = tgt_mask, tgt_key_padding_mask, False if isinstance(tgt_mask, Mask) else tgt_is_causal
    cross: Any = memory_mask, memory_key_padding_mask, memory_is_causal
    if _has_plain_layers(stack, nn.TransformerDecoderLayer, ["self_attn", "multihead_attn"]):
        own = _planned(stack.layers[0].self_attn, tgt, tgt, *own)
        cross = _planned(stack.layers[0].multihead_attn, tgt, memory, *cross)
    return stock(stack, tgt, memory, own[0], cross[0], own[1], cross[1], own[2], cross[2])


def _is_torchs(module: nn.Module, cls: type, name: str) -> bool:
    return isinstance(module, cls) and name not in vars(module) and stock_method(module, name) is getattr(cls, name)


def _is_torchs_attention(module: Any) -> bool:
    return _is_torchs(module, nn.MultiheadAttention, "forward") and not _has_hooks(module)


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _has_plain_layers(stack: Any, cls: type, attentions: list[str]) -> bool:
    """Whether only switched code of torch's sees the masks, so that one `Mask` can stand in for them."""
    for layer in stack.layers:
        blocks = ("forward", "_sa_block", "_mha_block")[: 1 + len(attentions)]
        if _has_hooks(layer) or not all(_is_torchs(layer, cls, name) for name in blocks):
            return False
        for module in (getattr(layer, name) for name in attentions):
            switched = is_switched(module, "forward") and _is_torchs_attention(module)
            if not switched or module.bias_k is not None or module.add_zero_attn:
                return False
    return len(stack.layers) > 0


def _planned(
    module: Any, query: Tensor, key: Tensor, mask: AnyMask, padding: Tensor | None, is_causal: bool | None
) -> tuple[AnyMask, Tensor | None, bool]:
    """The mask, the padding and `is_causal` for the layers: one `Mask`, unless a float mask adds to the scores."""
    if isinstance(mask, Mask) or query.dim() != 3 or key.dim() != 3:
        return mask, padding, bool(is_causal)
    batch_axis = 0 if module.batch_first else 1
    q_len, kv_len = query.shape[1 - batch_axis], key.shape[1 - batch_axis]
    causal = bool(is_causal and (padding is None or mask is None)) or (is_causal is not False and _holds_causal(mask))
    pairs, keys = as_4d(mask, padding, (query.shape[batch_axis], module.num_heads, q_len, kv_len))
    pairs = None if causal else pairs
    if any(x is not None and x.is_floating_point() for x in (pairs, keys)):
        return None if causal else mask, padding, causal
    rules = as_rules(pairs, keys, causal)
    sizes: Any = {"q_len": q_len, "kv_len": kv_len, "device": query.device}
    planned = Mask.from_dense(**rules, **sizes) if "mask" in rules else Mask(**rules, **sizes) if rules else None
    return planned, None, False


def _holds_causal(mask: AnyMask) -> bool:
    """As in torch's stacks, this reads the mask on the host. Compiled code plans the mask instead."""
    if torch.compiler.is_compiling() or not isinstance(mask, Tensor) or mask.dim() != 2:
        return False
    if mask.requires_grad or mask.is_meta:
        return False
    hidden = torch.ones_like(mask, dtype=torch.bool).triu(1)
    return torch.equal(mask, hidden if mask.dtype == torch.bool else additive(hidden, mask.dtype))


def _tokens_kept_in_inference(stack: Any, src: Tensor, padding: Tensor | None) -> Tensor | None:
    """Where torch's encoder would drop the padding and give zeros there, the other tokens. Otherwise None."""
    first = stack.layers[0]
    if padding is None or first.training or torch.compiler.is_compiling() or torch.is_autocast_enabled():
        return None
    if not (getattr(stack, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()):
        return None
    learning = torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters()))
    if learning or src.dim() != 3 or src.is_meta or padding.shape != src.shape[:2]:
        return None
    kept = padding.logical_not()
    padded_on_the_right = not getattr(stack, "mask_check", True) or not (kept[:, 1:] & ~kept[:, :-1]).any()
    return kept if padded_on_the_right else None
