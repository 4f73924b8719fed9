"""What the arguments of a transformers call say about packed samples and shared prompts, found with no host sync.

The host cannot know whether an integer mask holds ids or only 0 and 1, so both take one path and differ on the device.
"""

from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmask.integrations.transformers.checks import coverage_message, refuse, require, require_shape
from attnmask.positions import position_ids

Inputs = dict[str, Any]

BOUNDS = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")  # which the recurrent layers of some models take too
_HIDES = -9000.0  # masks are made with -1e4 or less, which bf16 rounds up


class Packing(NamedTuple):
    """The `[B, L]` tensors cover cached tokens too."""

    segments: Tensor  # alike for all tokens of a row that is not packed, padding included
    live: Tensor
    branches: Tensor | None
    is_packed: Tensor  # [B, 1]

    def to(self, device: torch.device | str) -> "Packing":
        branches = None if self.branches is None else self.branches.to(device)
        return Packing(self.segments.to(device), self.live.to(device), branches, self.is_packed.to(device))

    def positions(self) -> Tensor:
        return position_ids(self.segments.where(self.live, -1), branch_ids=self.branches)


def tokens_of(inputs: Inputs) -> Tensor | None:
    for name, rank in (("input_ids", 2), ("inputs_embeds", 3)):
        if is_tensor(inputs.get(name), rank):
            return inputs[name]
    return None


def is_tensor(value: Any, rank: int) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dim() == rank


def cache_of(values: Any) -> Any:
    caches = [values.get(name) for name in ("past_key_values", "cache")]
    return next((cache for cache in caches if hasattr(cache, "get_seq_length")), None)


def cached_length(inputs: Inputs) -> int | Tensor:
    return 0 if cache_of(inputs) is None else cache_of(inputs).get_seq_length()


def may_be_cached(inputs: Inputs) -> bool:
    return isinstance(cached_length(inputs), Tensor) or bool(cached_length(inputs) > 0)


def new_tokens(inputs: Inputs, per_token: Tensor, length: int) -> Tensor:
    """The indices of the call's own tokens in a tensor that covers the cache too."""
    return (torch.arange(length, device=per_token.device) + cached_length(inputs)).clamp_max(per_token.shape[1] - 1)


def find_packing(inputs: Inputs, tokens: Tensor) -> Packing | None:
    """None if the call cannot be packed, whatever its values."""
    mask, branches, past = inputs.get("attention_mask"), inputs.get("branch_ids"), cached_length(inputs)
    batch, length = tokens.shape[:2]
    if mask is not None and not is_tensor(mask, 2):
        given = {name: inputs.get(name) for name in ("branch_ids", *BOUNDS)}
        refuse_packing({**given, "input_ids": tokens}, "A 4D attention_mask is used as given, so it takes no packing.")
        is_square = is_tensor(mask, 4) and mask.shape[2:] == (length, length) and not may_be_cached(inputs)
        return _packing_of_pairs(mask.expand(batch, -1, -1, -1)) if is_square else None
    if mask is not None and not isinstance(past, Tensor) and mask.shape[1] != past + length:
        refuse_packing(inputs, coverage_message(mask.shape[1], past, length))
        return None
    if branches is not None:
        if mask is None and may_be_cached(inputs):
            raise ValueError("After a cache, branch_ids need an attention_mask that covers the cached tokens too.")
        require_shape("branch_ids", branches.shape, (batch, length) if mask is None else mask.shape)
        if branches.is_floating_point():
            raise TypeError(f"branch_ids must be integer, got {branches.dtype}. Use .long().")
    samples = _samples(inputs, tokens)
    if samples is not None and may_be_cached(inputs):
        refuse(samples != 0, "After a cache, give packed samples as ids in an attention_mask that covers it too.")
        samples = None
    if samples is None and branches is None and (mask is None or mask.dtype == torch.bool):
        return None
    mask = tokens.new_ones((batch, length), dtype=torch.bool) if mask is None else mask.to(tokens.device)
    return packing_of_ids(mask, samples, None if branches is None else branches.to(tokens.device))


def refuse_packing(inputs: Inputs, message: str) -> None:
    if inputs.get("branch_ids") is not None:
        raise ValueError(message)
    tokens, mask = tokens_of(inputs), inputs.get("attention_mask")
    masks = [x for name, x in inputs.items() if name.endswith("attention_mask") and is_tensor(x, 2)]
    found = [holds_ids(x).any() for x in masks if x.dtype != torch.bool]
    if tokens is not None and is_tensor(mask, 4):
        packing = find_packing(inputs, tokens)
        found += [] if packing is None else [packing.is_packed.any()]
    elif tokens is not None and (mask is None or is_tensor(mask, 2)):
        samples = _samples(inputs, tokens)
        found += [] if samples is None else [samples.any()]
    elif tokens is None and any(inputs.get(name) is not None for name in BOUNDS):
        raise ValueError(message)
    if found:
        refuse(torch.stack([x.to(found[0].device) for x in found]), message)


def require_whole_samples(packing: Packing, reason: str, counted: Tensor | bool = True) -> None:
    resumes = packing.is_packed & packing.live & (packing.positions() > 0) & ~follows_own_sample(packing)
    require(~(resumes & counted), f"A packed sample lies in several runs, and {reason}. Give each sample one run.")


def follows_own_sample(packing: Packing) -> Tensor:
    return packing.live & pad(packing.live, (1, -1)) & (packing.segments == packing.segments.roll(1, 1))


def holds_ids(mask: Tensor) -> Tensor:
    return ((mask != 0) & (mask != 1)).any(1, keepdim=True)


def renumbered(ids: Tensor) -> Tensor:
    """The same groups with ids from 0 to below the row's length."""
    ids = (ids if ids.is_floating_point() else ids.long()).contiguous()
    return torch.searchsorted(ids.sort().values, ids)


def joint_ids(first: Tensor, second: Tensor) -> Tensor:
    """Ids that are equal where both inputs are."""
    return renumbered(first) * first.shape[1] + renumbered(second)


def packing_of_ids(mask: Tensor, samples: Tensor | None, branches: Tensor | None) -> Packing:
    """Joins a 2D attention mask with a further division of the rows, which is 0 in a row of one sample."""
    is_packed = holds_ids(mask)
    for ids in (samples, branches):
        is_packed = is_packed if ids is None else is_packed | (ids != 0).any(1, keepdim=True)
    segments = renumbered(mask) if samples is None else joint_ids(mask, samples)
    return Packing(segments * is_packed, mask != 0, branches, is_packed)


def _samples(inputs: Inputs, tokens: Tensor) -> Tensor | None:
    """The new tokens' samples by the arguments other than the mask, from 0 in each row. Ids in the mask go first."""
    (batch, length), mask, positions = tokens.shape[:2], inputs.get("attention_mask"), inputs.get("position_ids")
    samples, offsets, key_offsets = (inputs.get(name) for name in BOUNDS)
    has_positions = isinstance(positions, Tensor) and positions.shape[-1] == length and positions.dim() <= 3
    if samples is None and offsets is None and key_offsets is None and (not has_positions or length == 1):
        return None
    mask = tokens.new_ones((1, 1), dtype=torch.bool) if mask is None else mask.to(tokens.device)
    ids = mask[:, new_tokens(inputs, mask, length)].expand(batch, -1)
    live = ids != 0
    latest = (torch.arange(1, length + 1, device=live.device) * live).cummax(1).values - 1
    before = pad(latest, (1, -1), value=-1)  # the live token before each
    follows, before = live & (before >= 0), before.clamp_min(0)
    if offsets is not None or key_offsets is not None:
        samples = _samples_by_offsets(offsets, key_offsets, live)
    if samples is not None:
        require_shape("seq_idx", samples.shape, live.shape)
        samples = samples.to(live.device)
        splits = follows & (samples == samples.gather(1, before)) & (ids != ids.gather(1, before))
        require(
            ~splits, "The ids in attention_mask divide a sample of seq_idx or cu_seq_lens_q. Pass one or the other."
        )
        first = samples.gather(1, live.int().argmax(1, keepdim=True))
        return (samples - first) * live
    starts = follows & _restarts(inputs["position_ids"].to(live.device), live, before) & ~holds_ids(mask)
    if is_tensor(inputs.get("branch_ids"), 2):
        starts = starts & (inputs["branch_ids"][:, -length:].to(live.device) == 0)
    return starts.cumsum(1)


def _restarts(positions: Tensor, live: Tensor, before: Tensor) -> Tensor:
    """Images stand still or fall on some axes. Beside them, only a return to the row's origin that lasts counts."""
    axes = positions[None] if positions.dim() < 3 else positions[:1] if len(positions) == 4 else positions
    low, high = (x.expand_as(live) for x in (axes.amin(0), axes.amax(0)))
    falls = high <= high.gather(1, before)
    if len(axes) == 1:
        return falls
    lag = (torch.arange(live.shape[1], device=live.device) - low).where(live, live.shape[1])
    lasts = lag.flip(1).cummin(1).values.flip(1) > lag.gather(1, before)
    at_origin = high <= high.gather(1, live.int().argmax(1, keepdim=True))
    return falls & ((low == high).all(1, keepdim=True) | (at_origin & lasts))


def _samples_by_offsets(offsets: Tensor | None, key_offsets: Tensor | None, live: Tensor) -> Tensor:
    message = "cu_seq_lens_q and cu_seq_lens_k must both be given, as equal 1D tensors."
    if offsets is None or key_offsets is None or offsets.shape != key_offsets.shape or offsets.dim() != 1:
        raise ValueError(message)
    require(offsets == key_offsets, message)
    offsets, index = offsets.to(live.device).long(), torch.arange(live.numel(), device=live.device).view(live.shape)
    samples = torch.searchsorted(offsets, index, right=True)
    covers = (offsets[-1] <= live.numel()) & ((index < offsets[-1]) | ~live).all()
    in_rows = ((samples[1:, 0] != samples[:-1, -1]) | ~live[1:, 0]).all()
    require(
        (offsets[0] == 0) & (offsets.diff() >= 0).all() & covers & in_rows,
        "cu_seq_lens_q must be offsets that rise from 0 to the number of tokens, with no sample in two rows.",
    )
    return samples


def _packing_of_pairs(mask: Tensor) -> Packing:
    """A row of a square mask is packed if it is exactly that of several causal samples. Padding does not see itself."""
    pairs = mask > _HIDES if mask.is_floating_point() else mask.bool()
    live = pairs[:, 0].diagonal(dim1=1, dim2=2)
    starts = live & ~pairs[:, 0].tril(-1).any(2)
    ids = starts.cumsum(1) * live
    is_causal = ((pairs == (ids[:, :, None] == ids[:, None]).tril()[:, None]) | ~live[:, None, :, None]).flatten(1)
    return packing_of_ids(ids.where(is_causal.all(1, keepdim=True), live), None, None)
