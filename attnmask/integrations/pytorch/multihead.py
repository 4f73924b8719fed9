"""`nn.MultiheadAttention` and its functional form. In their bool masks, True hides a pair."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, multi_head_attention_forward, pad

from attnmask.functional import attention
from attnmask.integrations.methods import Method
from attnmask.mask import Mask
from attnmask.sdpa import scaled_dot_product_attention

AnyMask = Tensor | Mask | None


def forward(
    stock: Method,
    module: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: AnyMask = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    batch_axis = 0 if module.batch_first else 1
    plain_nested = query is key is value and key_padding_mask is None and attn_mask is None and module.batch_first
    if need_weights or (query.is_nested and not plain_nested):
        attn_mask = _as_torch_mask(attn_mask, query.size(batch_axis) if query.dim() == 3 else 1, module.num_heads)
        return stock(
            module, query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        )
    if query.is_nested:  # from the inference path of an encoder
        lengths = [len(part) for part in query.unbind()]
        row = torch.cat(query.unbind())[None]
        mask = Mask(segment_ids=torch.repeat_interleave(torch.tensor(lengths)).to(row.device)[None], causal=is_causal)
        out, _ = forward(stock, module, row, row, row, None, False, mask)
        return torch.nested.as_nested_tensor(list(out[0].split(lengths)), layout=query.layout), None
    weights = module.in_proj_weight
    if weights is None:
        weights = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    q, k, v = _project((query, key, value), weights, module.in_proj_bias, module.num_heads, batch_axis)
    extra = _extra_keys(module.bias_k, module.bias_v, module.add_zero_attn, k)
    out = _attend(q, k, v, extra, attn_mask, key_padding_mask, is_causal, module.dropout if module.training else 0)
    return linear(_joined(out, query, batch_axis), module.out_proj.weight, module.out_proj.bias), None


def functional(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    *rest: Any,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """`torch.nn.functional.multi_head_attention_forward`."""
    given = _FUNCTIONAL_DEFAULTS | dict(zip(_FUNCTIONAL_DEFAULTS, rest, strict=False)) | keywords
    if given["need_weights"]:
        required = embed_dim_to_check, num_heads, in_proj_weight, in_proj_bias, bias_k, bias_v, add_zero_attn, dropout_p
        return multi_head_attention_forward(query, key, value, *required, out_proj_weight, out_proj_bias, **given)
    weights: Any = in_proj_weight
    if given["use_separate_proj_weight"]:
        weights = given["q_proj_weight"], given["k_proj_weight"], given["v_proj_weight"]
    q, k, v = _project((query, key, value), weights, in_proj_bias, num_heads, batch_axis=1)
    k, v = (
        x if static is None else static.reshape(*q.shape[:2], *static.shape[1:])
        for x, static in ((k, given["static_k"]), (v, given["static_v"]))
    )
    masks = given["attn_mask"], given["key_padding_mask"], given["is_causal"]
    out = _attend(q, k, v, _extra_keys(bias_k, bias_v, add_zero_attn, k), *masks, dropout_p if given["training"] else 0)
    return linear(_joined(out, query, batch_axis=1), out_proj_weight, out_proj_bias), None


_FUNCTIONAL_DEFAULTS: dict[str, Any] = {
    name: parameter.default
    for name, parameter in inspect.signature(multi_head_attention_forward).parameters.items()
    if parameter.default is not parameter.empty
}


def _project(
    inputs: tuple[Tensor, Tensor, Tensor], weights: Any, bias: Tensor | None, heads: int, batch_axis: int
) -> list[Tensor]:
    """q, k and v as `[B, H, L, D]`, from one stacked weight or from three."""
    query, key, value = inputs
    if query.dim() not in (2, 3) or key.dim() != query.dim() or value.dim() != query.dim():
        raise ValueError(f"query, key and value must be all 2D or all 3D, got {[list(x.shape) for x in inputs]}.")
    parts: Any
    if isinstance(weights, Tensor) and query is key is value:
        parts = linear(query, weights, bias).chunk(3, -1)
    else:
        weights = weights.chunk(3) if isinstance(weights, Tensor) else weights
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        parts = [linear(*operands) for operands in zip(inputs, weights, biases, strict=True)]
    parts = [x[None] if x.dim() == 2 else x.movedim(batch_axis, 0) for x in parts]
    return [torch.unflatten(x, 2, (heads, x.shape[2] // heads)).transpose(1, 2) for x in parts]


def _joined(out: Tensor, query: Tensor, batch_axis: int) -> Tensor:
    out = out.transpose(1, 2)
    return (out.squeeze(0) if query.dim() == 2 else out.movedim(0, batch_axis)).flatten(-2)


def _extra_keys(bias_k: Any, bias_v: Any, add_zero_attn: bool, k: Tensor) -> list[tuple[Tensor, ...]]:
    """The keys and values that follow the real ones, which no mask hides."""
    batch, heads, _, dim = k.shape
    extra = [] if bias_k is None else [(bias_k, bias_v)]
    extra += [(k.new_zeros(heads * dim),) * 2] if add_zero_attn else []
    return [tuple(x.reshape(1, heads, 1, dim).expand(batch, -1, -1, -1).to(k.dtype) for x in pair) for pair in extra]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extra: list[tuple[Tensor, ...]],
    attn_mask: AnyMask,
    padding: Tensor | None,
    is_causal: bool,
    dropout_p: float,
) -> Tensor:
    if isinstance(attn_mask, Mask):
        if padding is not None or extra:
            raise ValueError(
                "A Mask covers all the keys, so it excludes a key padding mask, add_bias_kv and add_zero_attn. "
                "Give it key_mask= for the padding."
            )
        return attention(q, k, v, attn_mask, dropout_p=dropout_p)
    # `is_causal` is a hint at what attn_mask holds, which torch takes only where there is no padding.
    causal = is_causal and (padding is None or attn_mask is None)
    pairs, keys = as_4d(None if causal else attn_mask, padding, (*q.shape[:3], k.shape[2]))
    if extra:
        k, v = (torch.cat([x, *(pair[side] for pair in extra)], 2) for side, x in enumerate((k, v)))
        pairs, keys = (None if x is None else pad(x, (0, len(extra))) for x in (pairs, keys))
    if not any(x is not None and x.is_floating_point() for x in (pairs, keys)):
        return attention(q, k, v, dropout_p=dropout_p, **as_rules(pairs, keys, causal))
    terms = [additive(x, q.dtype) for x in (pairs, keys) if x is not None]
    return scaled_dot_product_attention(q, k, v, sum(terms[1:], terms[0]), dropout_p, causal)


def as_4d(
    attn_mask: Tensor | None, padding: Tensor | None, shape: tuple[int, ...]
) -> tuple[Tensor | None, Tensor | None]:
    """Both masks, checked, in forms that broadcast to `shape`: `[B, H, Lq, Lk]`."""
    batch, heads, q_len, kv_len = shape
    for name, mask in (("attn_mask", attn_mask), ("key_padding_mask", padding)):
        if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
            raise TypeError(f"{name} must be bool or floating, got {mask.dtype}.")
    if attn_mask is not None:
        if attn_mask.shape != ((q_len, kv_len) if attn_mask.dim() == 2 else (batch * heads, q_len, kv_len)):
            raise ValueError(
                f"attn_mask must be [{q_len}, {kv_len}] or [{batch * heads}, {q_len}, {kv_len}], got shape "
                f"{list(attn_mask.shape)}."
            )
        attn_mask = attn_mask[None, None] if attn_mask.dim() == 2 else torch.unflatten(attn_mask, 0, (batch, heads))
    if padding is not None:
        if (padding[None] if padding.dim() == 1 else padding).shape != (batch, kv_len):
            raise ValueError(f"key_padding_mask must be [{batch}, {kv_len}], got shape {list(padding.shape)}.")
        padding = padding.reshape(batch, 1, 1, kv_len)
    return attn_mask, padding


def as_rules(pairs: Tensor | None, keys: Tensor | None, causal: bool) -> dict[str, Any]:
    """`attention`'s keywords for the bool masks that `as_4d` gave."""
    rules: dict[str, Any] = {"causal": True, "q_offset": 0} if causal else {}
    if pairs is not None:
        rules["mask"] = ~pairs
    if keys is not None:
        rules["key_mask"] = ~keys[:, 0, 0]
    return rules


def additive(mask: Any, dtype: torch.dtype) -> Any:
    """A bool mask as the 0 and `-inf` that torch's layers turn it into. Anything else is returned as it is."""
    if isinstance(mask, Tensor) and mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)
    return mask


def _as_torch_mask(mask: AnyMask, batch: int, heads: int) -> Tensor | None:
    if not isinstance(mask, Mask):
        return mask
    return ~mask.to_dense().expand(batch, heads, -1, -1).flatten(0, 1)
