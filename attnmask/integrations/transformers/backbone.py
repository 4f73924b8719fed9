"""What the model that builds the masks needs for a packed call: a mask that bears the packing, and positions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attnmask.integrations.transformers import packing as packed
from attnmask.integrations.transformers.checks import refuse, require
from attnmask.integrations.transformers.masks import PackedMask
from attnmask.integrations.transformers.packing import Inputs, Packing, is_tensor
from attnmask.integrations.transformers.verdicts import Verdict

_PACKED = "_attnmask_packed"  # on a cache: 1 if it was filled with packed samples, and 2 if with branches


def unmet_need(model: Any, inputs: Inputs, tokens: Tensor, verdict: Verdict) -> str | None:
    """Why this call may not be packed. Beside the verdict, these are what a probe on one short text cannot show."""
    given = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    config, cached = getattr(model, "config", None), packed.may_be_cached(inputs)
    if getattr(config, "attn_temperature_tuning", False) and (cached or tokens.shape[1] >= config.floor_scale):  # type: ignore[union-attr]
        return f"it scales queries by their index, so rows must hold at most {int(config.floor_scale) - 1} tokens"  # type: ignore[union-attr]
    if hasattr(model, "get_rope_index"):
        has_images = any(name.endswith("grid_thw") for name in given)
        if "position_ids" not in given or (has_images and given["position_ids"].dim() < 3):
            return "pass position_ids with them, on all the axes that it gives each sample's images"
    if verdict.refusal is not None:
        return verdict.refusal
    if "encoder_hidden_states" in given:
        return "it has cross-attention"
    for name, x in given.items():
        if ("label" in name or name in ("start_positions", "end_positions")) and x.shape[:2] != tokens.shape[:2]:
            return f"{name} must have one entry for each token, not one result for a whole row"
    if "branch_ids" in given and not verdict.jumps:
        return "it is not causal, or numbers tokens by their index. If it takes position_ids, pass attnmask's"
    unnumbered = verdict.numbering is None or (cached and verdict.numbering[3] is not None)
    if verdict.builds_masks and unnumbered and "position_ids" not in given:
        return "pass position_ids with them, since attnmask cannot number this model's tokens"
    return None


def hand_over(model: Any, inputs: Inputs, tokens: Any, packing: Packing | None, verdict: Verdict) -> Inputs:
    given = {name: x for name, x in inputs.items() if verdict.is_innermost or name not in packed.BOUNDS}
    given["branch_ids"], mask = None, inputs.get("attention_mask")
    if mask is None or is_tensor(mask, 2):
        require_same_packing(inputs, packing)
    if packing is not None:
        if inputs.get("position_ids") is None and verdict.numbering is not None:
            given["position_ids"] = _number(inputs, tokens, packing, verdict.numbering)
        _refuse_long_samples(model.config, packing)
    if is_tensor(mask, 4):
        if verdict.refusal is None:
            given["attention_mask"] = PackedMask(
                mask.new_ones(len(tokens), mask.shape[3], dtype=torch.bool), packing, mask
            )
    elif packing is not None:
        given["attention_mask"] = PackedMask(packing.live if mask is None else packing.live.to(mask.dtype), packing)
    elif mask is None and not packed.may_be_cached(inputs):
        # Given a mask, transformers does not search the positions for samples, by a rule of its own and on the host.
        live = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
        if verdict.refusal is None and verdict.numbering is not None:
            given["attention_mask"] = PackedMask(live, None)
        elif inputs.get("position_ids") is not None:
            given["attention_mask"] = live
    return given


def mark_cache(inputs: Inputs, output: Any, tokens: Tensor, packing: Packing | None) -> None:
    outputs = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else ()
    mask = inputs.get("attention_mask")
    for cache in (packed.cache_of(inputs), *outputs):
        if hasattr(cache, "get_seq_length") and tokens.shape[1] > 1 and (mask is None or isinstance(mask, Tensor)):
            setattr(cache, _PACKED, None if packing is None else _kind(packing))


def require_same_packing(inputs: Inputs, packing: Packing | None) -> None:
    kind = getattr(packed.cache_of(inputs), _PACKED, None)
    if kind is not None:
        require(
            (kind <= (0 if packing is None else _kind(packing))) | (packed.cached_length(inputs) == 0),
            "This cache holds packed samples or branches, so each later call needs their ids in an attention_mask "
            "that covers the cached tokens too, and their branch_ids if they had any.",
        )


def _kind(packing: Packing) -> Tensor:
    return packing.is_packed.any() * (1 if packing.branches is None else 2)


def _number(inputs: Inputs, tokens: Tensor, packing: Packing, numbering: Any) -> Tensor:
    """A row that is not packed gets the positions that the model would give it."""
    origin, filler, skips_padding, skipped_token = numbering
    new = packed.new_tokens(inputs, packing.live, tokens.shape[1])
    counted = packing.live if skips_padding else packing.live | ~packing.is_packed
    if skipped_token is not None and tokens.dim() == 2:
        counted = counted & (tokens != skipped_token)
    return (packing._replace(live=counted).positions() + origin).where(counted, filler)[:, new]


def _refuse_long_samples(config: Any, packing: Packing) -> None:
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in (ropes, *ropes.values()):  # one for the model, or one for each kind of layer
        if not isinstance(rope, dict) or rope.get("rope_type") not in ("dynamic", "longrope"):
            continue
        size = rope.get("original_max_position_embeddings", config.max_position_embeddings)
        if packing.live.shape[1] > size:
            message = f"A sample of over {size} tokens changes the rotary frequencies of all, so it cannot be packed."
            refuse((packing.positions() >= size) & packing.live & packing.is_packed.any(), message)
