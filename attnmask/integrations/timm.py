"""timm: Swin and SwinV2 read their bias from its table, and the SDPA calls of other models go to attnmask."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import swin_transformer as swin
from timm.models import swin_transformer_v2 as swin_v2
from torch import Tensor, nn

from attnmask.bias import RelativeBias
from attnmask.functional import attention
from attnmask.integrations.methods import Undone, override, replace, unclaimed_modules, uses, wrap
from attnmask.mask import Mask

_MAX_LOGIT_SCALE = math.log(100)


def switch(model: nn.Module) -> bool:
    found = False
    for module in unclaimed_modules(model):
        forward = type(module).forward
        if forward is swin.WindowAttention.forward:
            replace(module, "forward", "timm.swin")
        elif forward is swin_v2.WindowAttention.forward:
            replace(module, "forward", "timm.swin_v2")
        elif _is_stock_swin_block(module):
            override(module, "dynamic_mask", True)
            replace(module, "get_attn_mask", "timm.shift_mask")
        elif _calls_sdpa(module):
            wrap(module, "forward", "redirect.sdpa")
        else:
            continue
        found = True
    return found


def unswitch(model: nn.Module, undone: Undone) -> None:
    block: Any
    for block in (module for module, names in undone.items() if "dynamic_mask" in names):
        block._init_buffers()  # a dynamic block leaves its stored mask behind when the input size is set


def _is_stock_swin_block(module: Any) -> bool:
    if not isinstance(module, swin.SwinTransformerBlock):
        return False
    stock_mask = type(module).get_attn_mask is swin.SwinTransformerBlock.get_attn_mask
    stock_call = type(module)._attn is swin.SwinTransformerBlock._attn
    return stock_mask and stock_call and type(module.attn).forward is swin.WindowAttention.forward


def _calls_sdpa(module: nn.Module) -> bool:
    forward = type(module).forward
    in_timm = forward.__module__.startswith("timm.")
    return in_timm and getattr(module, "fused_attn", True) and uses(forward, "scaled_dot_product_attention")


def _shift_mask(block: Any, x: Tensor | None = None, *args: Any, **kwargs: Any) -> Mask | Tensor | None:
    """The shift wraps the first rows and columns around to the end, where they must not meet their new neighbours."""
    if x is None or not any(block.shift_size):
        return swin.SwinTransformerBlock.get_attn_mask(block, x, *args, **kwargs)
    (_, height, width, _), (rows, columns) = x.shape, block.shift_size
    region = x.new_zeros((1, height, width, 1), dtype=torch.int32)
    region[:, height - rows :].add_(1)
    region[:, :, width - columns :].add_(2)
    return Mask(segment_ids=swin.window_partition(region, block.window_size).flatten(1), repeat_batch=True)


def _swin_forward(module: Any, x: Tensor, mask: Mask | Tensor | None = None) -> Tensor:
    q, k, v = _split_heads(module, module.qkv(x))
    return _attend_windows(module, q, k, v, module.relative_position_bias_table, mask, module.scale)


def _swin_v2_forward(module: Any, x: Tensor, mask: Tensor | None = None) -> Tensor:
    """Its logits span 200, so the shift mask's -100 does not hide a pair and has to stay a bias."""
    if module.q_bias is None:
        qkv = module.qkv(x)
    else:
        bias = torch.cat([module.q_bias, module.k_bias, module.v_bias])
        qkv = module.qkv(x).add_(bias) if module.qkv_bias_separate else F.linear(x, module.qkv.weight, bias)
    q, k, v = _split_heads(module, qkv)
    q = F.normalize(q, dim=-1) * module.logit_scale.clamp_max(_MAX_LOGIT_SCALE).exp()
    table = 16 * module.cpb_mlp(module.relative_coords_table).flatten(0, -2).sigmoid()
    return _attend_windows(module, q, F.normalize(k, dim=-1), v, table, mask, 1.0)


def _split_heads(module: Any, qkv: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in qkv.unflatten(2, (3, module.num_heads, -1)).unbind(2)]


def _attend_windows(
    module: Any, q: Tensor, k: Tensor, v: Tensor, table: Tensor, mask: Mask | Tensor | None, scale: float
) -> Tensor:
    # index[i, j] is index[i, -1] + index[0, j], so timm's buffer holds both of a RelativeBias's indices.
    index = module.relative_position_index
    relative = RelativeBias(table.T, index[:, -1], index[0])
    dense = mask[:, None].repeat(q.shape[0] // mask.shape[0], 1, 1, 1) if isinstance(mask, Tensor) else None
    dropout_p = module.attn_drop.p if module.attn_drop.training else 0.0
    out = attention(q, k, v, mask if dense is None else None, bias=(relative, dense), scale=scale, dropout_p=dropout_p)
    return module.proj_drop(module.proj(out.transpose(1, 2).flatten(2)))


CHANGES = {
    "swin": lambda stock: _swin_forward,
    "swin_v2": lambda stock: _swin_v2_forward,
    "shift_mask": lambda stock: _shift_mask,
}
