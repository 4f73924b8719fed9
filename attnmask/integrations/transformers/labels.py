"""Which token predicts which, and so the labels and loss of a causal model on packed samples."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmask.integrations.transformers import packing as packed
from attnmask.integrations.transformers.checks import require_shape
from attnmask.integrations.transformers.packing import Inputs, Packing, joint_ids, packing_of_ids, renumbered

IGNORED = -100


def cut_labels(inputs: Inputs, packing: Packing, tokens: Tensor) -> Inputs:
    """The labels, less those that no token of their own sample predicts, if any row is packed."""
    new, cut = packed.new_tokens(inputs, packing.live, tokens.shape[1]), {}
    kept = packed.follows_own_sample(packing) if packing.branches is None else predictors(packing) >= 0
    kept = (kept | ~packing.is_packed.any())[:, new]
    for name, shift in (("labels", 0), ("shift_labels", 1)):
        if isinstance(inputs.get(name), Tensor) and inputs[name].shape == kept.shape:
            labels = inputs[name].to(kept.device)
            if packing.branches is None:
                counted = pad(labels != IGNORED, (shift, -shift))
                counted = torch.zeros_like(packing.live).index_copy(1, new, counted)
                packed.require_whole_samples(packing, "a shift cannot reach the label after a gap", counted)
            keep = pad(kept, (-1, 1), value=True) & packing.live[:, new] | ~packing.is_packed.any() if shift else kept
            cut[name] = labels.masked_fill(~keep, IGNORED).to(inputs[name].device)
    return cut


def with_branched_loss(model: Any, output: Any, labels: Tensor, packing: Packing, count: Any) -> Any:
    """The logits of a prompt's last token serve the first label of every branch, which no shift can express."""
    logits = output.logits
    require_shape("labels", labels.shape, packing.live.shape)
    require_shape("logits", logits.shape[:2], packing.live.shape)
    source = predictors(packing).to(logits.device)
    loss = model.loss_function(
        logits=logits[torch.arange(len(source), device=source.device)[:, None], source.clamp_min(0)],
        labels=None,
        shift_labels=labels.to(logits.device).masked_fill(source < 0, IGNORED),
        vocab_size=logits.shape[-1],
        num_items_in_batch=count,
    )
    if getattr(output, "aux_loss", None) is not None:
        loss = loss + model.config.get_text_config().router_aux_loss_coef * output.aux_loss.to(loss.device)
    return type(output)(loss=loss, **output)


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
