"""Bad input raises before any kernel runs, and the message names the cause."""

import pytest
import torch

import attnmask
from attnmask import Mask, RelativeBias, attention, scaled_dot_product_attention, varlen_attention
from attnmask.core import dispatch

Q, K = torch.zeros(2, 4, 6, 8), torch.zeros(2, 2, 9, 8)
IDS, FLAGS = torch.zeros(2, 9, dtype=torch.long), torch.ones(2, 1, 6, 9, dtype=torch.bool)
PACKED, OFFSETS = torch.zeros(9, 2, 8), torch.tensor([0, 4, 9])


def call(**options):
    return lambda: attention(Q, K, K, **options)


def broadcast(*shape):
    return torch.zeros(1).expand(shape)


CASES = {
    "q must be .*varlen_attention": lambda: attention(Q[0], K, K),
    "k must be a tensor, got list": lambda: attention(Q, [], K),
    r"q \[2, 4, 6, 8\] and k \[1, 2, 9, 8\] must agree": lambda: attention(Q, K[:1], K),
    r"k \[2, 2, 9, 8\] and v \[2, 2, 5, 8\]": lambda: attention(Q, K, K[:, :, :5]),
    r"6 heads.*9 of k.*transpose": lambda: attention(Q.transpose(1, 2), K.transpose(1, 2), K.transpose(1, 2)),
    "1 or more, got 8 for q and k and 0": lambda: attention(Q, K, broadcast(2, 2, 9, 0)),
    "float32, torch.float32 and torch.bfloat16.*autocast": lambda: attention(Q, K, K.bfloat16()),
    "share a device, got cpu, meta": lambda: attention(Q, K.to("meta"), K),
    "at most 134217728 tokens": lambda: attention(Q, broadcast(2, 2, 2**28, 8), broadcast(2, 2, 2**28, 8)),
    "Split the batch": lambda: attention(*[broadcast(2**20, 2**5, 2**5, 8)] * 3),
    r"must be bool, got torch.float32.*\.bool\(\).*bias=": call(mask=FLAGS.float()),
    r"mask must be 4D.*\[2, 6, 9\].*mask\[:, None\]": call(mask=FLAGS[:, 0]),
    "mask covers 5 queries but there are 6": call(mask=FLAGS[:, :, :5]),
    "mask covers 6 keys but there are 9.*cached": call(mask=FLAGS[..., :6]),
    "mask has 2 heads but q has 4": call(mask=FLAGS.repeat(1, 2, 1, 1)),
    "mask is on meta": call(mask=FLAGS.to("meta")),
    "mask must be a Mask or a bool tensor": call(mask="causal"),
    "covers 640 keys but there are 9.*true length": call(mask=Mask(causal=True, kv_len=640)),
    "covers 9 queries but q has 6.*q_len=6": call(mask=Mask(key_mask=IDS)),
    "already planned, so causal": call(mask=Mask(key_mask=IDS, q_len=6), causal=True),
    "mask has batch 3 but q has batch 2": call(key_mask=IDS[:1].repeat(3, 1)),
    "mask has batch 2 but q has batch 4.*repeat_batch": lambda: attention(
        Q.repeat(2, 1, 1, 1), *[K.repeat(2, 1, 1, 1)] * 2, key_mask=IDS
    ),
    "key_mask has batch 3 but segment_ids has batch 2": lambda: Mask(segment_ids=IDS, key_mask=IDS[:1].repeat(3, 1)),
    "no argument 'is_causal'": call(is_causal=False),
    "ambiguous with 6 queries and 9 keys.*key_mask": call(segment_ids=IDS),
    r"segment_ids must be \[batch, length\].*segment_ids\[None\]": call(segment_ids=IDS[0]),
    "segment_ids must be bool or integer": call(segment_ids=IDS.float()),
    "key_mask must be bool or integer.*bias=": call(key_mask=IDS.float()),
    "key_mask is on meta": call(key_mask=IDS.to("meta")),
    "pad_id needs segment_ids": call(pad_id=0),
    "q_segment_ids needs segment_ids": call(q_segment_ids=IDS[:, :6]),
    "q_segment_ids covers 9 queries but there are 6": call(segment_ids=IDS, q_segment_ids=IDS),
    "causal and block_starts": call(causal=True, block_starts=IDS),
    "branch_ids needs causal": call(branch_ids=IDS),
    "causal must be True or False": call(causal="yes"),
    "window bounds must be 0 or more.*None": call(window=(-1, 0)),
    r"window must be \(left, right\)": call(window=4),
    "6 queries at q_offset 4 do not lie among the 9 keys": call(segment_ids=IDS, q_offset=4),
    "q_offset must be an int": call(causal=True, q_offset=1.5),
    r"kv_lengths must be \[batch\]": call(kv_lengths=IDS),
    "Pass kv_len=": lambda: Mask(causal=True),
    r"position_ids must be \[batch, length\]": lambda: Mask.from_position_ids(IDS[None]),
    "mask_mod must return one bool": lambda: Mask.from_function(lambda b, h, i, j: i - j, 1, 1, 4, 4),
    r"bias must be 4D.*bias\[:, None\]": call(bias=torch.zeros(2, 1, 9)),
    r"bias \[2, 1, 6, 16\] does not broadcast.*\[2, 4, 6, 9\]": call(bias=torch.zeros(2, 1, 6, 16)),
    "bias must be fp32 or q's.*mask=": call(bias=FLAGS),
    "surplus Tensor": call(bias=(FLAGS.float(), FLAGS.float())),
    r"table must be \[4 or 1, entries\].*table.T": call(bias=RelativeBias(torch.zeros(15, 4), IDS[0, :6], IDS[0])),
    r"k_index must be \[9\]": call(bias=RelativeBias.alibi(4, 6, 6)),
    "runs from 3 to 3, but .* has 3 entries": call(bias=RelativeBias(torch.zeros(4, 3), IDS[0, :6], IDS[0] + 3)),
    r"169 displacements.*\[169, 4\].*RelativeBias.swin": lambda: RelativeBias.window(torch.zeros(169, 4), (7, 7)),
    r"sinks must be \[4\]": call(sinks=torch.zeros(2)),
    "softcap must be positive.*None": call(softcap=0.0),
    "scale must be a number": call(scale=torch.ones(())),
    "scale must be finite": call(scale=float("nan")),
    "dropout_p must lie between": call(dropout_p=1.5),
    "backend must be one of": call(backend="flash"),
    "backend='cuda' cannot serve this forward pass": call(backend="cuda"),
    "backend='triton' cannot serve": lambda: attention(Q.double(), K.double(), K.double(), backend="triton"),
    "cu_seqlens_k must not fall": lambda: varlen_attention(*[PACKED] * 3, OFFSETS, OFFSETS.flip(0)),
    "cu_seqlens_q .*within the 9 tokens": lambda: varlen_attention(*[PACKED] * 3, OFFSETS + 1, OFFSETS),
    "3 offsets .* has 2": lambda: varlen_attention(*[PACKED] * 3, OFFSETS, OFFSETS[:2]),
    "enable_gqa=True": lambda: scaled_dot_product_attention(Q, K, K),
    "one LSE for each": lambda: attnmask.merge([Q, Q], [Q[..., 0]]),
    "plan must be the `plan` attribute": lambda: torch.ops.attnmask.attention(Q, K, K, plan=[IDS, IDS]),
}


@pytest.mark.parametrize("message", CASES)
def test_bad_input(message, monkeypatch):
    monkeypatch.setattr("attnmask.backends.torch.forward", None)
    with pytest.raises((ValueError, TypeError, dispatch.Refusal), match=message):
        CASES[message]()
