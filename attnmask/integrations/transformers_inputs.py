"""Rewrites a packed call's arguments into ones that a stock model treats rightly: a bool mask, positions and labels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmask.integrations import transformers_packing as packed
from attnmask.integrations.transformers_attention import plan_tensor
from attnmask.integrations.transformers_models import Numbering, Traits
from attnmask.integrations.transformers_packing import IGNORED, Packing, Scope, refuse, require_shape
from attnmask.positions import position_ids

Inputs = dict[str, Any]


def prepare(inputs: Inputs, traits: Traits, scope: Scope, model_name: str) -> None:
    """Changes `inputs` in place, and leaves in `scope` what the mask function needs."""
    mask, tokens, past = inputs.get("attention_mask"), _tokens(inputs), _cached_length(inputs)
    if isinstance(mask, Tensor) and mask.dim() == 4:
        scope.dense = mask, plan_tensor(mask)
    reason = traits.refusal or _refusal(inputs, traits, tokens, past)
    if reason is not None or tokens is None:
        refuse_packing(inputs, f"{model_name} cannot take packed samples or branch_ids: {reason}.")
    elif scope.dense is not None:
        refuse_packing(inputs, "A 4D attention_mask is used as given, so no other packing can be added to it.")
        batch, length = tokens.shape[:2]
        if scope.dense[0].shape == (batch, 1, length, length) and not _may_be_cached(past):
            _renumber_and_cut(inputs, traits, packed.packing_of_pairs(scope.dense[1]), tokens, past)
    elif mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        refuse_packing(inputs, "Packing needs a [batch, length] attention_mask, or none.")
    elif mask is not None and not isinstance(past, Tensor) and mask.shape[1] != past + tokens.shape[1]:
        refuse_packing(inputs, packed.coverage_message(mask.shape[1], past, tokens.shape[1]))
    else:
        scope.packing = _find_packing(inputs, scope, tokens, past)
        if scope.packing is not None:
            _renumber_and_cut(inputs, traits, scope.packing, tokens, past)


def _find_packing(inputs: Inputs, scope: Scope, tokens: Tensor, past: int | Tensor) -> Packing | None:
    mask, branches = inputs.get("attention_mask"), inputs.pop("branch_ids", None)
    samples = _pop_samples(inputs, branches)
    if _may_be_cached(past):
        message = (
            "After a cache, packed samples and branch_ids need an attention_mask that covers the cached tokens too."
        )
        if samples is not None:
            refuse(packed.varies(samples), message + " Give the samples' ids in it.")
        if mask is None and branches is not None:
            raise ValueError(message)
        samples = None
    elif mask is None:
        # Given a mask, transformers does not search the positions for samples, which would stall the host.
        mask = inputs["attention_mask"] = scope.all_live = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
    if mask is None or (mask.dtype == torch.bool and samples is None and branches is None):
        return None
    for name, ids in (("branch_ids", branches), ("seq_idx", samples)):
        if ids is not None:
            require_shape(name, ids.shape, mask.shape)
    if branches is not None and branches.is_floating_point():
        raise TypeError(f"branch_ids must be integer, got {branches.dtype}. Use .long().")
    if mask.dtype != torch.bool:
        inputs["attention_mask"] = (mask != 0).to(mask.dtype)
    samples, branches = (ids if ids is None else ids.to(tokens.device) for ids in (samples, branches))
    return packed.packing_of_ids(mask.to(tokens.device), samples, branches)


def _may_be_cached(past: int | Tensor) -> bool:
    return isinstance(past, Tensor) or past > 0


def refuse_packing(inputs: Inputs, message: str) -> None:
    if inputs.pop("branch_ids", None) is not None:
        raise ValueError(message)
    masks = [inputs.get(name) for name in ("attention_mask", "decoder_attention_mask")]
    found = [packed.holds_ids(x) for x in masks if isinstance(x, Tensor) and x.dim() == 2 and x.dtype != torch.bool]
    samples = _pop_samples(inputs, None)
    for is_packed in found if samples is None else [*found, packed.varies(samples)]:
        refuse(is_packed, message)


def _tokens(inputs: Inputs) -> Tensor | None:
    for name, rank in (("input_ids", 2), ("inputs_embeds", 3)):
        if isinstance(inputs.get(name), Tensor) and inputs[name].dim() == rank:
            return inputs[name]
    return None


def _cached_length(inputs: Inputs) -> int | Tensor:
    for name in ("past_key_values", "cache"):
        if hasattr(inputs.get(name), "get_seq_length"):
            return inputs[name].get_seq_length()
    return 0


def _refusal(inputs: Inputs, traits: Traits, tokens: Tensor | None, past: int | Tensor) -> str | None:
    if tokens is None:
        return "it was given no [batch, length] input_ids"
    has_cache = _may_be_cached(past)
    if traits.longest_row is not None and (has_cache or tokens.shape[1] > traits.longest_row):
        return f"it scales queries by their index in the row, so rows must hold at most {traits.longest_row} tokens"
    if inputs.get("position_ids") is None and (
        traits.numbering is None or (has_cache and traits.numbering.skipped_token is not None)
    ):
        return "pass position_ids with them, since attnmask cannot number this model's tokens"
    return None


def _pop_samples(inputs: Inputs, branches: Tensor | None) -> Tensor | None:
    """The samples by `DataCollatorWithFlattening`'s arguments, which must not reach a vision tower's attention."""
    seq_idx, offsets, key_offsets = (inputs.pop(name, None) for name in ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"))
    tokens, positions = _tokens(inputs), inputs.get("position_ids")
    if tokens is None:
        return seq_idx
    batch, length = tokens.shape[:2]
    if key_offsets is not offsets:
        message = "cu_seq_lens_q and cu_seq_lens_k must both be given, and be equal."
        if offsets is None or key_offsets is None or offsets.shape != key_offsets.shape:
            raise ValueError(message)
        packed.require((offsets == key_offsets).all(), message)
    if offsets is not None:
        return packed.samples_by_offsets(offsets, batch, length)
    if seq_idx is not None or positions is None or inputs.get("attention_mask") is not None or length == 1:
        return seq_idx
    if positions.dim() == 3 and len(positions) == 4:  # Qwen-VL's text axis, before time, height and width
        positions = positions[0]
    if positions.dim() != 2 or positions.shape[1] != length:
        return None
    if branches is not None:
        require_shape("branch_ids", branches.shape, (batch, length))
    return packed.samples_by_position(positions.expand(batch, -1), branches)


def _renumber_and_cut(inputs: Inputs, traits: Traits, packing: Packing, tokens: Tensor, past: int | Tensor) -> None:
    new = (torch.arange(tokens.shape[1], device=packing.live.device) + past).clamp_max(packing.live.shape[1] - 1)
    if inputs.get("position_ids") is None and traits.numbering is not None:
        inputs["position_ids"] = _number(packing, traits.numbering, inputs.get("input_ids"), new)
    if not traits.shifts_labels or packing.branches is not None:
        return
    kept = packed.follows_own_sample(packing)[:, new]
    for name, keep in (("labels", kept), ("shift_labels", pad(kept, (-1, 1), value=True))):
        labels = inputs.get(name)
        if labels is not None and labels.shape[:2] == keep.shape:
            inputs[name] = labels.masked_fill(~keep.to(labels.device), IGNORED)
            if name == "shift_labels" or inputs.get("shift_labels") is None:
                first = int(name == "labels")
                recount(inputs, labels[:, first:], inputs[name][:, first:])
        elif labels is not None:
            refuse(packing.is_packed, f"With packed samples, {name} must have one entry for each input token.")


def recount(inputs: Inputs, labels: Tensor, kept_labels: Tensor) -> None:
    """`Trainer` counted the labels before those between samples were dropped. A smaller count is someone else's."""
    total = inputs.get("num_items_in_batch")
    if total is not None:
        counted, kept = ((x != IGNORED).sum() for x in (labels, kept_labels))
        inputs["num_items_in_batch"] = torch.where((total >= counted) & (kept > 0), total * (kept / counted), total)


def _number(packing: Packing, numbering: Numbering, input_ids: Tensor | None, new: Tensor) -> Tensor:
    counted = packing.live if numbering.skips_masked else packing.live | ~packing.is_packed
    if numbering.skipped_token is not None and input_ids is not None:
        counted = counted.scatter(1, new.expand_as(input_ids), counted[:, new] & (input_ids != numbering.skipped_token))
    positions = position_ids(packing.segments.where(counted, -1), branch_ids=packing.branches)
    skips = numbering.skips_masked or numbering.skipped_token is not None
    return (positions.where(counted, -int(skips)) + numbering.origin)[:, new]
