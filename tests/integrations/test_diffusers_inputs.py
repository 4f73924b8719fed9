"""An enabled diffusers model takes a `Mask`, and heads over 512."""

import pytest
import torch

import attnmask
from tests.integrations import stock
from tests.integrations.stock import DEVICE, assert_same, both_passes
from tests.integrations.test_diffusers import Attention, diffusers, processors, prompts, randn


def assert_as_dense(model, run, mask):
    """`run(model, mask)` on the enabled model, against the stock one with that mask as a tensor."""
    wanted = both_passes(model, lambda model: run(model, mask.to_dense()[:, 0]))
    with stock.OpCounts() as ops:
        assert_same(both_passes(attnmask.enable(model), lambda model: run(model, mask)), wanted)
    assert ops.counts["_fwd"]
    return ops.counts


class OwnProcessor(processors.AttnProcessor2_0):
    pass


@pytest.mark.parametrize("processor", [processors.AttnProcessor2_0, OwnProcessor])
def test_a_mask_in_the_attention_module(processor):
    model, x = stock.randomized(Attention(8, heads=2, dim_head=4, processor=processor())), randn(2, 11, 8)
    mask = attnmask.Mask(segment_ids=prompts())
    counts = assert_as_dense(model, lambda model, mask: model(x, attention_mask=mask), mask)
    assert processor is OwnProcessor or not (counts["_plan"] or counts["_trace"])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, attention_mask=mask), model(x, attention_mask=mask))


def test_a_mask_over_the_prompt_in_pixart():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "cross_attention_dim": 8, "num_layers": 2}
    model = stock.randomized(
        diffusers.PixArtTransformer2DModel(**sizes, sample_size=4, use_additional_conditions=False)
    )
    inputs = randn(2, 4, 4, 4), randn(2, 11, 8), torch.tensor([3.0, 7.0], device=DEVICE)
    mask = attnmask.Mask.from_dense(prompts()[:, None, None])
    assert_as_dense(model, lambda model, mask: model(*inputs, encoder_attention_mask=mask).sample, mask)


def test_a_mask_through_dispatch_attention_fn():
    from diffusers.models.transformers.transformer_flux import FluxAttention

    model, x = stock.randomized(FluxAttention(8, heads=2, dim_head=4)), randn(1, 11, 8)
    mask = attnmask.Mask(window=(2, 3), kv_len=11, device=DEVICE)
    assert not assert_as_dense(model, lambda model, mask: model(x, attention_mask=mask), mask)["_plan"]
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, attention_mask=mask), model(x, attention_mask=mask))


def test_the_one_large_head_of_wans_vae():
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanAttentionBlock

    x = randn(1, 640, 2, 3, 3)
    stock.check_switch(stock.randomized(WanAttentionBlock(640), std=0.01), lambda model: model(x))
