"""diffusers: each attention module keeps its processor, and the SDPA calls that it makes go to attnmask.

So norms, rotary embeddings, residuals, LoRA and IP-Adapter stay diffusers' own code, as does a processor set later.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from diffusers.hooks.layer_skip import AttentionProcessorSkipHook
from diffusers.models import attention_processor as processors
from diffusers.models.attention import AttentionModuleMixin
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from torch import Tensor, nn

from attnmask.core.errors import key_length_error
from attnmask.integrations import legacy
from attnmask.integrations.methods import override, replace, stock_method, unclaimed_modules, uses, wrap
from attnmask.integrations.redirect import RedirectSdpa, redirected
from attnmask.mask import Mask

__getattr__ = legacy.lookup


class ScaledProcessor(processors.AttnProcessor2_0):
    """Stands in for a processor that computes the same without SDPA. Unlike its base, it follows `attn.scale`."""


_WITH_PROCESSOR = (processors.Attention, processors.MochiAttention, AttentionModuleMixin)
_WITHOUT_SDPA = (processors.AttnProcessor, processors.SlicedAttnProcessor, processors.XFormersAttnProcessor)
# These view the prepared mask as [batch, heads, queries, keys] and do nothing else with it.
_VIEW_MASK_AS_4D = (
    ScaledProcessor,
    processors.AttnProcessor2_0,
    processors.FusedAttnProcessor2_0,
    processors.IPAdapterAttnProcessor2_0,
)
_SDPA_BACKENDS = ("native", "_native_math", "_native_efficient", "_native_flash", "_native_cudnn")


def switch(model: nn.Module) -> bool:
    modules = [module for module in unclaimed_modules(model) if _is_attention(module)]
    if not any(_reaches_sdpa(module) or _can_stand_in(module) for module in modules):
        return False
    for module in modules:
        _require_sdpa_backend(module)
        if _can_stand_in(module):
            override(module, "processor", ScaledProcessor())
        if isinstance(module, processors.Attention):
            replace(module, "prepare_attention_mask", "diffusers.mask")
        wrap(module, "forward", "diffusers.sdpa")
    return True


def _is_attention(module: nn.Module) -> bool:
    if isinstance(module, _WITH_PROCESSOR):
        return True
    return type(module).__module__.startswith("diffusers.") and _reaches_sdpa(module)


def _reaches_sdpa(module: nn.Module) -> bool:
    code = type(module.processor).__call__ if hasattr(module, "processor") else type(module).forward
    return uses(code, "scaled_dot_product_attention") or uses(code, "dispatch_attention_fn")


def _can_stand_in(module: Any) -> bool:
    if type(getattr(module, "processor", None)) not in _WITHOUT_SDPA:
        return False
    return module.norm_q is None and module.norm_k is None  # which those processors skip


def _redirect(module: Any) -> AbstractContextManager[Any]:
    hooks = module._diffusers_hook.hooks.values() if hasattr(module, "_diffusers_hook") else ()
    if any(isinstance(hook, AttentionProcessorSkipHook) for hook in hooks):
        return nullcontext()  # perturbed-attention guidance must itself see the SDPA call, in order to drop it
    _require_sdpa_backend(module)
    return RedirectSdpa(module.scale if isinstance(getattr(module, "processor", None), ScaledProcessor) else None)


def _require_sdpa_backend(module: nn.Module) -> None:
    processor: Any = getattr(module, "processor", None)
    if not hasattr(type(processor), "_attention_backend") or type(processor)._attention_backend is not None:
        return  # it has no backends, or is written for one, as FlexAttention's processors are
    if getattr(processor, "_parallel_config", None) is not None:
        raise ValueError("attnmask cannot serve a model under diffusers' context parallelism. Use one or the other.")
    backend = processor._attention_backend or _AttentionBackendRegistry._active_backend
    if backend not in _SDPA_BACKENDS:
        raise ValueError(
            f"This model is set to diffusers' {getattr(backend, 'value', backend)!r} attention backend, which would "
            "run in place of attnmask. Call model.set_attention_backend('native'), or attnmask.disable(model)."
        )


class _ViewedAsMask:
    """Hands a `Mask` through a processor that views its mask as 4D."""

    def __init__(self, mask: Mask) -> None:
        self.mask, self.shape = mask, mask.shape

    def view(self, *shape: int) -> Mask:
        return self.mask


def _prepare_mask(
    attn: Any, attention_mask: Tensor | Mask | None, target_length: int, batch_size: int, out_dim: int = 3
) -> Any:
    """As diffusers' method, which copies the mask for each head and pads one of the wrong length."""
    if isinstance(attention_mask, Mask):
        if type(attn.processor) in _VIEW_MASK_AS_4D:
            return _ViewedAsMask(attention_mask)
        # Any other processor may compute with its mask, as the additive tensor that diffusers passes.
        bias = attention_mask.to_dense().float().log().expand(batch_size, attn.heads, -1, -1)
        return bias.flatten(0, 1) if out_dim == 3 else bias
    if attention_mask is not None and type(attn.processor) in _VIEW_MASK_AS_4D:
        if attention_mask.shape[-1] != target_length:
            raise key_length_error("attention_mask", attention_mask.shape[-1], target_length)
        if attention_mask.shape[0] == batch_size:
            return attention_mask.reshape(batch_size, 1, -1, target_length).expand(-1, attn.heads, -1, -1)
    return stock_method(attn, "prepare_attention_mask")(attn, attention_mask, target_length, batch_size, out_dim)


CHANGES = {"mask": lambda stock: _prepare_mask, "sdpa": redirected(_redirect)}
