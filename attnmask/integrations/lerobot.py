"""lerobot: pi0, pi0.5 and SmolVLA.

These build dense masks, and call eager attention, through names that are global to their files. Patching those would
switch every policy in the process, so a switched policy runs the same code with its own copy of the globals.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from lerobot.policies import pi_gemma
from lerobot.policies.pi0 import modeling_pi0 as pi0
from lerobot.policies.pi05 import modeling_pi05 as pi05
from lerobot.policies.smolvla.modeling_smolvla import VLAFlowMatching
from lerobot.policies.smolvla.smolvlm_with_expert import SmolVLMWithExpertModel
from torch import Tensor, nn
from transformers.models.gemma import modeling_gemma

from attnmask.core.errors import require_4d
from attnmask.functional import attention
from attnmask.integrations.methods import claim, override, replace, uses, wrap
from attnmask.mask import Mask
from attnmask.sdpa import scaled_dot_product_attention

_BACKBONES = (pi0.PaliGemmaWithExpertModel, pi05.PaliGemmaWithExpertModel, SmolVLMWithExpertModel)
_POLICIES = (pi0.PI0Pytorch, pi05.PI05Pytorch, VLAFlowMatching)


def switch(model: nn.Module) -> bool:
    for module in model.modules():
        if isinstance(module, _BACKBONES):
            _switch_backbone(module)
        elif isinstance(module, _POLICIES) and _takes_rules(module):
            _switch_methods(module)
    return any(isinstance(module, _BACKBONES) for module in model.modules())


def _switch_backbone(backbone: Any) -> None:
    _switch_methods(backbone)
    if isinstance(backbone, SmolVLMWithExpertModel):
        streams = (backbone.get_vlm_model().text_model, backbone.lm_expert)
    else:
        streams = (backbone.paligemma.model.language_model, backbone.gemma_expert.model)
        tower = backbone.paligemma.model.vision_tower
        claim(tower)
        for layer in tower.encoder.layers:
            wrap(layer.self_attn, "forward", "redirect.sdpa")
    for stream in streams:
        claim(stream)
        for module in stream.modules():
            _switch_methods(module)


def _takes_rules(policy: nn.Module) -> bool:
    """A subclass may edit a mask on its way, so it keeps lerobot's tensors, which the backbone also takes."""
    parts = [policy, *(child for child in policy.children() if isinstance(child, _BACKBONES))]
    methods = [(part, owner, name) for part in parts for owner, name in _METHODS if isinstance(part, owner)]
    return all(getattr(type(part), name) is getattr(owner, name) for part, owner, name in methods)


def _switch_methods(module: Any) -> None:
    for owner, name in _METHODS:
        if owner in type(module).__mro__ and getattr(type(module), name) is getattr(owner, name):
            if owner in _POLICIES and module.config.compile_model and name in vars(module):
                method = partial(_call, owner, name, module)
                override(module, name, torch.compile(method, mode=module.config.compile_mode))
            else:
                replace(module, name, _label(owner, name))


def _label(owner: type, name: str) -> str:
    return f"lerobot.{owner.__module__.split('.')[2]}.{owner.__name__}.{name}"


def _call(owner: type, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A model holds the key of each method, since a function with its own globals cannot be pickled."""
    return _METHODS[owner, name](*args, **kwargs)


class _Blocks:
    """What `make_att_2d_masks` returns, as rules. Like that tensor, it can be sliced.

    `span` is the first query, the end of the queries and the end of the keys. Slices share their plans.
    """

    def __init__(self, valid: Tensor, starts: Tensor) -> None:
        self.valid, self.starts = valid.bool(), starts
        self.span = (0, valid.shape[1], valid.shape[1])
        self.plans: list[tuple[tuple[int, int, int], Mask]] = []
        self.query_axis = 1

    def _with(self, span: tuple[int, int, int], query_axis: int) -> "_Blocks":
        view = _Blocks(self.valid, self.starts)
        view.span, view.plans, view.query_axis = span, self.plans, query_axis
        return view

    def with_head_axis(self, dtype: torch.dtype | None = None) -> "_Blocks":
        self.plan()
        return self._with(self.span, 2)

    def __getitem__(self, index: tuple[slice, ...]) -> "_Blocks":
        *leading, queries, keys = (*index, slice(None))[: self.query_axis + 2]
        from_start = all(part.start is None and part.step is None for part in (*leading, keys))
        if not from_start or queries.step is not None or any(part.stop is not None for part in leading):
            raise NotImplementedError(f"attnmask cannot follow lerobot in taking {index} of a mask.")
        first, end, kv_len = self.span
        q_start, q_end = _bound(queries.start, end - first, 0), _bound(queries.stop, end - first, end - first)
        return self._with((first + q_start, first + q_end, _bound(keys.stop, kv_len, kv_len)), self.query_axis)

    def plan(self) -> Mask:
        for span, mask in self.plans:
            if span == self.span:
                return mask
        first, end, kv_len = self.span
        if first >= kv_len:  # every key precedes every query, so only the padding matters
            mask = Mask(segment_ids=self.valid[:, :kv_len], q_segment_ids=self.valid[:, first:end], pad_id=0)
        else:
            valid, starts = self.valid[:, :kv_len], self.starts[:, :kv_len]
            mask = Mask(segment_ids=valid, pad_id=0, block_starts=starts, q_offset=first, q_len=end - first)
        # pi0.5 slices its 4D mask inside a checkpoint, where Dynamo allows no side effect.
        if self.query_axis == 1 or not torch.compiler.is_compiling():
            self.plans.append((self.span, mask))
        return mask


class _JoinableBlocks(_Blocks):
    """Only this form takes part in torch's functions: Dynamo would offer it a checkpoint too."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A denoising step puts the prefix's padding, expanded over the queries, before the suffix's mask."""
        if func is not torch.cat or kwargs != {"dim": 2}:
            return NotImplemented
        prefix, suffix = args[0]
        cached = prefix.shape[2]
        joined = _Blocks(torch.cat([prefix[:, 0], suffix.valid], 1), nn.functional.pad(suffix.starts, (cached, 0)))
        return joined[:, cached:]


def _bound(bound: int | None, length: int, default: int) -> int:
    if bound is None:
        return default
    return max(length + bound, 0) if bound < 0 else min(bound, length)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: _Blocks | Tensor | None, scale: float, **options: Any) -> Tensor:
    """From `[B, H, L, D]` to `[B, L, H, D]`. A bf16 prefix may meet an fp32 expert."""
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    qkv = q.to(dtype), k.to(dtype), v.to(dtype)
    if isinstance(mask, _Blocks):
        out = attention(*qkv, mask.plan(), scale=scale, **options)
    else:
        if mask is not None:
            require_4d("attention_mask", mask)
            mask = mask.float() if mask.is_floating_point() and mask.dtype != dtype else mask
        out = scaled_dot_product_attention(*qkv, mask, scale=scale, enable_gqa=True, **options)
    return out.transpose(1, 2).to(v.dtype)


def _joint_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: float, fp32_attention: bool = False
) -> Tensor:
    return _attend(q.float() if fp32_attention else q, k, v, mask, scaling)


def _pi0_attention(*args: Any) -> tuple[Tensor, None]:
    return _joint_attention(*args), None


def _gemma_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *, scaling: float, dropout: float, **kwargs: Any
) -> tuple[Tensor, None]:
    if kwargs.get("output_attentions"):
        raise ValueError("attnmask never forms the attention weights. For output_attentions, disable it.")
    # Set to SDPA, transformers leaves out a mask that is only causal.
    if mask is None and module.config._attn_implementation != "eager" and module.is_causal and q.shape[2] > 1:
        return _attend(q, k, v, None, scaling, dropout_p=dropout, is_causal=True), None
    return _attend(q, k, v, mask, scaling, dropout_p=dropout), None


def _gemma_mask(*, attention_mask: Any, **kwargs: Any) -> Any:
    if isinstance(attention_mask, _Blocks):
        return attention_mask
    return pi_gemma.create_causal_mask(attention_mask=attention_mask, **kwargs)


def _smolvla_attention(
    module: nn.Module, mask: _Blocks | Tensor, batch_size: int, head_dim: int, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    mask = mask[:, None] if isinstance(mask, Tensor) else mask
    return _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, head_dim**-0.5).flatten(2)


def _with_globals(function: Any, **replacements: Any) -> Callable[..., Any]:
    function = inspect.unwrap(function)
    for name in replacements:
        if not uses(function, name):
            raise ImportError(
                f"attnmask does not know this version of lerobot: {function.__qualname__} no longer uses {name}."
            )
    # Given a `__name__`, Dynamo would look for the replacements in the original module.
    scope = {name: value for name, value in function.__globals__.items() if name != "__name__"} | replacements
    code = function.__code__.replace()  # Dynamo keeps its compiled graphs on the code object
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _methods() -> dict[tuple[type, str], Callable[..., Any]]:
    gemma = SimpleNamespace(
        apply_rotary_pos_emb=modeling_gemma.apply_rotary_pos_emb, eager_attention_forward=_pi0_attention
    )
    pi0_layer = _with_globals(pi0.compute_layer_complete, modeling_gemma=gemma)
    pi05_layer = _with_globals(pi05.compute_layer_complete, _joint_attention=_joint_attention)
    as_rules, as_4d = {"make_att_2d_masks": _JoinableBlocks}, {"prepare_attention_masks_4d": _Blocks.with_head_axis}
    replacements: dict[tuple[type, str], dict[str, Any]] = {
        (pi0.PaliGemmaWithExpertModel, "forward"): {"compute_layer_complete": pi0_layer},
        (pi05.PaliGemmaWithExpertModel, "forward"): {"compute_layer_complete": pi05_layer},
        (pi05.PI05Pytorch, "_prepare_attention_masks_4d"): as_4d,
        (pi_gemma.PiGemmaModel, "forward"): {"create_causal_mask": _gemma_mask},
        (modeling_gemma.GemmaAttention, "forward"): {
            "ALL_ATTENTION_FUNCTIONS": SimpleNamespace(get_interface=lambda name, default: _gemma_attention)
        },
    }
    for policy in _POLICIES:
        for name in ("forward", "sample_actions", "denoise_step"):
            replacements[policy, name] = as_rules | as_4d if policy is pi0.PI0Pytorch else as_rules
    methods = {key: _with_globals(getattr(*key), **names) for key, names in replacements.items()}
    for policy in (pi0.PI0Pytorch, pi05.PI05Pytorch):  # the decorator that was unwrapped
        methods[policy, "sample_actions"] = torch.no_grad()(methods[policy, "sample_actions"])
    return methods | {(SmolVLMWithExpertModel, "eager_attention_forward"): _smolvla_attention}


_METHODS = _methods()
CHANGES = {_label(*key).partition(".")[2]: lambda stock, key=key: partial(_call, *key) for key in _METHODS}
