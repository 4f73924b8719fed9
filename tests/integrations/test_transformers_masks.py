"""The registered functions, called as transformers calls them."""

import pytest
import torch

import attnmask
from attnmask import reference
from tests.integrations.stock import DEVICE, OpCounts
from tests.integrations.transformers_cases import PACKED, PADDED, tiny, transformers

masks = transformers.masking_utils
CAUSAL, ANYWHERE = masks.causal_mask_function, masks.bidirectional_mask_function
BLOCKS = torch.tensor([[-1, 0, 0, 0, -1, 1, 1, 2, 2, 2, -1, -1, 3, 3]] * 3, device=DEVICE)
IDS = PACKED[[0, 1, 0]]
LEFT = torch.tensor([0, 0, 3], device=DEVICE)
IN_BLOCKS = masks.or_masks(CAUSAL, masks.blockwise_overlay(BLOCKS))

RULES = {
    "causal": CAUSAL,
    "anywhere": ANYWHERE,
    "sliding": masks.sliding_window_causal_mask_function(4),
    "no window": masks.sliding_window_causal_mask_function(0),
    "both sides": masks.sliding_window_bidirectional_mask_function(2),
    "left bound only": masks.sliding_window_overlay(3),
    "chunked": masks.chunked_causal_mask_function(4, LEFT),
    "packed": masks.and_masks(CAUSAL, masks.packed_sequence_mask_function(IDS)),
    "blocks": IN_BLOCKS,
    "blocks within a window": masks.and_masks(IN_BLOCKS, masks.sliding_window_overlay(2)),
    "written anew": lambda b, h, i, j: (j <= i) & (j > i - 3),
}
OTHERS = {
    "strict": lambda b, h, i, j: j < i,
    "reversed": lambda b, h, i, j: i <= j,
    "strided": masks.and_masks(CAUSAL, lambda b, h, i, j: (i - j) % 2 == 0),
    "sinks": masks.or_masks(RULES["sliding"], lambda b, h, i, j: j == 4),
    "blocks undone": masks.and_masks(IN_BLOCKS, CAUSAL),
    "blocks beyond a window": masks.or_masks(
        masks.sliding_window_causal_mask_function(2), masks.blockwise_overlay(BLOCKS)
    ),
    "two windows": masks.and_masks(RULES["sliding"], masks.sliding_window_overlay(2)),
    "two tables": lambda b, h, i, j: IDS[b, i] == BLOCKS[b, j],
    "a method": lambda b, h, i, j: (i - j).abs() <= 2,
    "a function": lambda b, h, i, j: torch.logical_or(j <= i, j == 9),
    "nothing to see": lambda b, h, i, j: torch.zeros_like(i >= j),
}


@pytest.fixture(scope="module")
def layer():
    return attnmask.enable(tiny("llama")).model.layers[0].self_attn


@pytest.mark.parametrize("name", [*RULES, *OTHERS])
@pytest.mark.parametrize(("q_length", "q_offset", "kv_offset"), [(14, 0, 0), (3, 11, 4), (3, torch.tensor(6), 0)])
def test_closures_mean_what_they_mean_to_sdpa(layer, name, q_length, q_offset, kv_offset):
    arguments = {
        "batch_size": 3,
        "q_length": q_length,
        "kv_length": 14 - kv_offset,
        "q_offset": q_offset.to(DEVICE) if torch.is_tensor(q_offset) else q_offset,
        "kv_offset": kv_offset,
        "mask_function": {**RULES, **OTHERS}[name],
        "attention_mask": PADDED[:, : q_offset + q_length].bool(),
        "device": DEVICE,
    }
    with OpCounts() as ops:
        planned = transformers.AttentionMaskInterface()["attnmask"](**arguments)
    assert torch.equal(planned.mask.to_dense(), masks.sdpa_mask(**arguments, allow_is_causal_skip=False))
    assert bool(ops.counts["_pack"]) == (name in OTHERS)


@pytest.mark.parametrize(
    ("options", "q_len", "rules"),
    [
        ({}, 9, {"causal": True}),
        ({}, 4, {"causal": True, "q_offset": 0}),
        ({}, 1, {}),
        ({"is_causal": False}, 9, {}),
        ({"sliding_window": 4}, 9, {"causal": True, "window": (3, 0)}),
        ({"sliding_window": 4}, 1, {"causal": True, "window": (3, 0)}),
        (
            dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 4, 9], device=DEVICE)),
            9,
            {"causal": True, "segment_ids": torch.tensor([[0] * 4 + [1] * 5], device=DEVICE)},
        ),
    ],
)
def test_without_a_mask_the_arguments_rule(layer, options, q_len, rules):
    q, k, v = (torch.randn(1, 2, length, 8, device=DEVICE) for length in (q_len, 9, 9))
    out, _ = transformers.AttentionInterface()["attnmask"](layer, q, k, v, None, **options)
    expected, _ = reference.attention(q, k, v, reference.allowed(q_len, 9, DEVICE, **rules))
    assert out.is_contiguous()
    torch.testing.assert_close(out, expected.transpose(1, 2).float())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["blocks within a window", "chunked", "a method", "a function"])
def test_closures_mean_the_same_when_compiled(layer, name):
    torch.compiler.reset()
    plan, closure = transformers.AttentionMaskInterface()["attnmask"], {**RULES, **OTHERS}[name]

    def pairs(live):
        return plan(3, 14, 14, mask_function=closure, attention_mask=live, device=DEVICE).mask.to_dense()

    assert torch.equal(torch.compile(pairs, fullgraph=True, backend="eager")(PADDED.bool()), pairs(PADDED.bool()))
