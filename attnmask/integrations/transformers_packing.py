"""What the inputs of a transformers call say about packed samples and shared prompts, found with no host sync.

The host cannot know whether an integer mask holds ids or only 0 and 1, so both take one path and differ on the device.
"""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmask.core.plan import HI, LO, SOLID
from attnmask.mask import Mask

IGNORED = -100


class Packing(NamedTuple):
    """The `[B, L]` tensors cover cached tokens too."""

    segments: Tensor  # alike for all tokens, padding included, unless `is_packed`
    live: Tensor
    branches: Tensor | None
    is_packed: Tensor  # one bool for the batch

    def to(self, device: torch.device | str) -> "Packing":
        branches = None if self.branches is None else self.branches.to(device)
        return Packing(self.segments.to(device), self.live.to(device), branches, self.is_packed.to(device))


class Scope:
    """What the outermost call of a model knows, and transformers does not hand on to the mask function."""

    def __init__(self, family: object, text_config: Any = None) -> None:
        self.family, self.text_config = family, text_config
        self.packing: Packing | None = None
        self.packing_applied = False
        self.all_live: Tensor | None = None
        self.dense: tuple[Tensor, Mask] | None = None


class _Running(threading.local):
    def __init__(self) -> None:
        self.scope: Scope | None = None  # no class default, which Dynamo would read in place of the thread's value


running = _Running()


def require(holds: Tensor, message: str) -> None:
    """Checks values without stalling the host: where it cannot read them, this is a device-side assertion."""
    if holds.is_cpu and not torch.compiler.is_compiling():
        if not holds:
            raise ValueError(message)
    else:
        torch._assert_async(holds, message)


def refuse(found: Tensor, message: str) -> None:
    """Like `require`, but waits for the device if it may, since an assertion there would end the process."""
    waits = not torch.compiler.is_compiling() and not found.is_meta
    require(
        ~(found.cpu() if waits and not (found.is_cuda and torch.cuda.is_current_stream_capturing()) else found), message
    )


def holds_ids(mask: Tensor) -> Tensor:
    return ((mask != 0) & (mask != 1)).any()


def varies(ids: Tensor) -> Tensor:
    return (ids != ids[:, :1]).any()


def renumbered(ids: Tensor) -> Tensor:
    """The same groups with ids from 0 to below the row's length."""
    ids = (ids if ids.is_floating_point() else ids.long()).contiguous()
    return torch.searchsorted(ids.sort().values, ids)


def joint_ids(first: Tensor, second: Tensor) -> Tensor:
    """Ids that are equal where both inputs are."""
    return renumbered(first) * first.shape[1] + renumbered(second)


def samples_by_position(position_ids: Tensor, branches: Tensor | None) -> Tensor:
    starts = position_ids.diff(prepend=position_ids[:, :1] - 1) != 1
    return (starts if branches is None else starts & (branches == 0)).cumsum(1)


def samples_by_offsets(cu_seq_lens: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch * length, device=cu_seq_lens.device)
    return torch.searchsorted(cu_seq_lens[1:].long(), tokens, right=True).view(batch, length)


def packing_of_ids(mask: Tensor, samples: Tensor | None, branches: Tensor | None) -> Packing:
    """Joins a 2D attention mask with a further division of the rows."""
    is_packed = holds_ids(mask) if branches is None else mask.new_ones((), dtype=torch.bool)
    if samples is not None:
        is_packed = is_packed | varies(samples)
    ids = renumbered(mask) if samples is None else joint_ids(mask, samples)
    return Packing(ids * is_packed, mask != 0, branches, is_packed)


def packing_of_pairs(mask: Mask) -> Packing:
    """A square mask is packed if it is exactly that of causal samples in a row. Padding does not see itself."""
    queries = mask.plan[0][:, 0]
    first, token = queries[:, LO], torch.arange(mask.shape[2], device=mask.device)
    live = (first <= token) & (token < queries[:, HI])
    starts = live & (first == token)
    continues = pad(live, (1, -1)) & (first == first.roll(1, 1))
    causal = (queries[:, HI] == token + 1) & (queries[:, SOLID] == 1) & (starts | continues)
    is_packed = (causal | ~live).all() & (starts.sum(1) > 1).any()
    return Packing((first.long() + 1) * live * is_packed, live, None, is_packed)


def follows_own_sample(packing: Packing) -> Tensor:
    """Whether the token before each token may predict it. In a batch that is not packed, it always may."""
    inside = packing.live & pad(packing.live, (1, -1)) & (packing.segments == packing.segments.roll(1, 1))
    return inside | ~packing.is_packed


def predictors(packing: Packing) -> Tensor:
    """The index of the token whose logits predict each token: the latest that it sees, or -1 if there is none."""
    segments, live, branches, _ = packing
    if branches is None:
        latest = _latest_earlier(segments, live)
    else:
        in_prompt = _latest_earlier(segments, live & (branches == 0))
        latest = in_prompt.maximum(_latest_earlier(joint_ids(segments, branches), live))
    return latest.masked_fill(~live, -1)


def _latest_earlier(groups: Tensor, counted: Tensor) -> Tensor:
    groups, order = renumbered(groups).sort(stable=True)
    floor = groups * (groups.shape[1] + 1)  # lifts each group above those before it, so one running maximum serves all
    latest = pad((floor + (order + 1) * counted.gather(1, order)).cummax(1).values, (1, -1))
    return torch.empty_like(order).scatter(1, order, (latest - floor).clamp_min(0) - 1)


def token_log_probs(
    logits: Tensor, input_ids: Tensor, attention_mask: Tensor | None = None, branch_ids: Tensor | None = None
) -> Tensor:
    """fp32 `[B, L]`: each token's log-probability, given the logits of a call with these arguments.

    A branch's first token is predicted by its prompt's last, which a shift by one would miss. Padding, each sample's
    first token, and ids of -100 get 0.
    """
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    for name, shape in (("logits", logits.shape[:-1]), ("attention_mask", mask.shape)):
        require_shape(name, shape, input_ids.shape)
    if branch_ids is not None:
        require_shape("branch_ids", branch_ids.shape, input_ids.shape)
    source = predictors(packing_of_ids(mask, None, branch_ids))
    scored, source = (source >= 0) & (input_ids != IGNORED), source.clamp_min(0)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    rows = torch.arange(len(source), device=source.device)[:, None]
    return (logits[rows, source, input_ids * scored] - logits.logsumexp(-1).gather(1, source)).where(scored, 0)


def require_shape(name: str, shape: torch.Size, wanted: tuple[int, ...]) -> None:
    if tuple(shape) != tuple(wanted):
        raise ValueError(f"{name} covers {list(shape)} tokens but there are {list(wanted)}, as [batch, length].")


def coverage_message(covered: int, cached: int, new: int) -> str:
    return (
        f"attention_mask covers {covered} tokens but there are {cached + new}: {cached} cached and {new} new. "
        "It must cover cached tokens too, and every token that an image was expanded to."
    )
