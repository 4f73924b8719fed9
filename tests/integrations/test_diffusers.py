import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import attnmask
from tests.integrations import stock
from tests.integrations.stock import DEVICE, assert_same, both_passes, check_switch, forward_calls

diffusers = pytest.importorskip("diffusers")

from diffusers.hooks import HookRegistry, LayerSkipConfig, ModelHook, apply_layer_skip  # noqa: E402
from diffusers.models import attention_processor as processors  # noqa: E402
from diffusers.models.attention_processor import Attention  # noqa: E402


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def prompts(tokens=11):
    """The second prompt is padded on the right."""
    return (torch.arange(tokens) < torch.tensor([[tokens], [tokens // 2]])).to(DEVICE)


def with_inputs(model, **inputs):
    inputs = {"timestep": torch.tensor([3.0, 7.0], device=DEVICE), **inputs}
    return stock.randomized(model), lambda model: model(**inputs).sample


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("CrossAttnDownBlock2D", "AttnDownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=12,
        attention_head_dim=2,
    )
    return with_inputs(
        model, sample=randn(2, 4, 6, 6), encoder_hidden_states=randn(2, 11, 12), encoder_attention_mask=prompts()
    )


def pixart():
    model = diffusers.PixArtTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        num_layers=2,
        cross_attention_dim=24,
        sample_size=8,
        caption_channels=12,
    )
    text = {"encoder_hidden_states": randn(2, 11, 12), "encoder_attention_mask": prompts()}
    return with_inputs(model, hidden_states=randn(2, 4, 8, 8), **text)


TWO_STREAMS = {"in_channels": 4, "num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 2}


def flux():
    model = diffusers.FluxTransformer2DModel(
        **TWO_STREAMS, num_single_layers=1, joint_attention_dim=12, pooled_projection_dim=8, axes_dims_rope=(4, 4, 4)
    )
    return with_inputs(
        model,
        hidden_states=randn(2, 15, 4),
        encoder_hidden_states=randn(2, 11, 12),
        pooled_projections=randn(2, 8),
        img_ids=randn(15, 3),
        txt_ids=randn(11, 3),
        joint_attention_kwargs={"attention_mask": torch.cat([prompts(), prompts(15)], 1)},
    )


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(**TWO_STREAMS, joint_attention_dim=12, axes_dims_rope=(4, 4, 4))
    text = {"encoder_hidden_states": randn(2, 11, 12), "encoder_hidden_states_mask": prompts()}
    return with_inputs(model, hidden_states=randn(2, 15, 4), img_shapes=[(1, 3, 5)] * 2, **text)


def hunyuan_video():
    model = diffusers.HunyuanVideoTransformer3DModel(
        **TWO_STREAMS,
        num_single_layers=1,
        num_refiner_layers=1,
        guidance_embeds=False,
        text_embed_dim=12,
        pooled_projection_dim=8,
        rope_axes_dim=(4, 4, 4),
    )
    text = {"encoder_hidden_states": randn(2, 11, 12), "encoder_attention_mask": prompts()}
    return with_inputs(model, hidden_states=randn(2, 4, 3, 4, 6), pooled_projections=randn(2, 8), **text)


def wan():
    model = diffusers.WanTransformer3DModel(**TWO_STREAMS, out_channels=4, text_dim=12, freq_dim=8, ffn_dim=16)
    return with_inputs(model, hidden_states=randn(2, 4, 3, 4, 6), encoder_hidden_states=randn(2, 11, 12))


def sd3():
    model = diffusers.SD3Transformer2DModel(
        **TWO_STREAMS, sample_size=8, joint_attention_dim=12, caption_projection_dim=24, pooled_projection_dim=8
    )
    text = {"encoder_hidden_states": randn(2, 11, 12), "pooled_projections": randn(2, 8)}
    return with_inputs(model, hidden_states=randn(2, 4, 8, 8), **text)


def cross_attention(**options):
    layer = stock.randomized(Attention(query_dim=16, heads=2, dim_head=8, **options))
    inputs = randn(2, 5, 16), randn(2, 11, 16), (~prompts())[:, None] * -10000.0
    return layer, lambda layer: layer(*inputs)


@pytest.mark.parametrize(
    ("build", "layers"), [(unet, 5), (pixart, 4), (flux, 3), (qwen_image, 2), (hunyuan_video, 4), (wan, 4), (sd3, 2)]
)
def test_models_match_stock(build, layers):
    counts = check_switch(*build())
    assert counts["_fwd"] == counts["_bwd"] == layers
    assert counts["_pack"] == (build is hunyuan_video)  # only its text refiner has a mask that is dense


def test_the_founding_case():
    layer = Attention(query_dim=256, heads=8, dim_head=64).to(DEVICE, torch.bfloat16)
    inputs = [x.bfloat16() for x in (randn(2, 350, 256), randn(2, 700, 256), (~prompts(700))[:, None] * -10000.0)]

    def run(layer):
        return layer(*(x.to(layer.to_q.weight.dtype) for x in inputs))

    exact, expected = both_passes(copy.deepcopy(layer).double(), run), both_passes(layer, run)
    with stock.OpCounts() as ops:
        stock.assert_as_accurate(both_passes(attnmask.enable(layer), run), expected, exact)
    assert ops.counts["_fwd"] == ops.counts["_bwd"] == 1
    assert not ops.counts["_plan"] and not ops.counts["repeat_interleave"]


@pytest.mark.parametrize("keys", [690, 704])
def test_a_mask_of_another_length_is_an_error(keys):
    layer = attnmask.enable(cross_attention()[0])
    with pytest.raises(ValueError, match=f"covers {keys} keys but there are 700"):
        layer(randn(2, 5, 16), randn(2, 700, 16), randn(2, 1, keys))
    with stock.OpCounts() as ops:  # the error has not left torch's SDPA redirected
        torch.nn.functional.scaled_dot_product_attention(*randn(3, 1, 1, 4, 8))
    assert not ops.counts["_fwd"]


@pytest.mark.parametrize("shape", [(2, 11), (2, 1, 11), (2, 5, 11), (4, 1, 11), (4, 5, 11), (2, 1, 5, 11)])
@pytest.mark.parametrize("boolean", [False, True])
def test_every_shape_of_mask(shape, boolean):
    layer = cross_attention()[0]
    layer.register_parameter("learned_mask", torch.nn.Parameter(randn(*shape)))
    x, text = randn(2, 5, 16), randn(2, 11, 16)
    check_switch(layer, lambda layer: layer(x, text, layer.learned_mask > -0.5 if boolean else layer.learned_mask))


def test_norms_residual_and_rescaling_are_kept():
    options = {"norm_num_groups": 4, "spatial_norm_dim": 3, "residual_connection": True, "rescale_output_factor": 2.0}
    layer = Attention(query_dim=32, heads=2, dim_head=8, qk_norm="rms_norm", **options)
    image, condition = randn(2, 32, 3, 5), randn(2, 3, 3, 5)
    check_switch(stock.randomized(layer), lambda layer: layer(image, temb=condition))


@pytest.mark.parametrize("processor", [processors.AttnProcessor(), processors.SlicedAttnProcessor(2)])
@pytest.mark.parametrize("scale_qk", [True, False])
def test_processors_without_sdpa_are_stood_in_for(processor, scale_qk):
    layer, run = cross_attention(processor=processor, scale_qk=scale_qk)
    check_switch(layer, run)
    assert layer.processor is processor


def test_the_xformers_processor_is_stood_in_for():
    layer, run = cross_attention()
    expected = both_passes(layer, run)
    layer.set_processor(processors.XFormersAttnProcessor())
    assert_same(both_passes(attnmask.enable(layer), run), expected)


def test_a_processor_set_later_is_served_and_outlives_disable():
    layer, _ = cross_attention(processor=processors.AttnProcessor())
    adapter = processors.IPAdapterAttnProcessor2_0(hidden_size=16, cross_attention_dim=16).to(DEVICE)
    inputs = randn(2, 5, 16), (randn(2, 11, 16), [randn(2, 4, 16)]), randn(2, 1, 11)
    attnmask.enable(layer).set_processor(adapter)
    assert forward_calls(layer, lambda layer: layer(*inputs)) == 2
    assert attnmask.disable(layer).processor is adapter
    check_switch(layer, lambda layer: layer(*inputs))


def test_added_keys_still_get_their_mask_padded():
    processor = processors.AttnAddedKVProcessor2_0()
    layer = Attention(query_dim=16, heads=2, dim_head=8, added_kv_proj_dim=12, norm_num_groups=4, processor=processor)
    inputs = randn(2, 16, 3, 3), randn(2, 11, 12), randn(2, 1, 11)
    check_switch(stock.randomized(layer), lambda layer: layer(*inputs))


def test_attention_blocks_without_a_processor():
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanAttentionBlock

    video = randn(2, 8, 2, 3, 3)
    check_switch(stock.randomized(WanAttentionBlock(8)), lambda block: block(video))


def test_linear_attention_alone_is_refused():
    with pytest.raises(ValueError, match="no attention"):
        attnmask.enable(cross_attention(processor=processors.SanaLinearAttnProcessor2_0())[0])


def test_another_backend_is_refused():
    model, run = flux()
    model.set_attention_backend("flex")
    with pytest.raises(ValueError, match="'flex' attention backend"):
        attnmask.enable(model)
    model.reset_attention_backend()
    attnmask.enable(model)
    with diffusers.attention_backend("flex"), pytest.raises(ValueError, match="'flex' attention backend"):
        run(model)
    assert forward_calls(model, run)


@pytest.mark.parametrize("hook_first", [True, False])
def test_guidance_that_skips_attention_scores_still_does(hook_first):
    model, run = pixart()
    reference = copy.deepcopy(model)
    skip = LayerSkipConfig([0], "transformer_blocks", skip_attention=False, skip_attention_scores=True, skip_ff=False)
    if not hook_first:
        attnmask.enable(model)
    for hooked in (model, reference):
        apply_layer_skip(hooked, skip)
    assert_same(both_passes(attnmask.enable(model), run), both_passes(reference, run))


@pytest.mark.parametrize("hook_first", [True, False])
def test_hooks_outlive_enable_and_disable(hook_first):
    class Doubles(ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    layer, run = cross_attention()
    expected = 2 * run(layer)
    if not hook_first:
        attnmask.enable(layer)
    HookRegistry.check_if_exists_or_initialize(layer).register_hook(Doubles(), "doubles")
    for change, calls in ((attnmask.enable, 1), (attnmask.disable, 0), (attnmask.enable, 1)):
        assert forward_calls(change(layer), run) == calls
        torch.testing.assert_close(run(layer), expected)


@pytest.mark.parametrize(("build", "layers"), [(pixart, 4), (qwen_image, 2)])
def test_gradient_checkpointing_recomputes_with_attnmask(build, layers):
    model, run = build()
    model.enable_gradient_checkpointing()
    assert check_switch(model, run)["_fwd"] == 2 * layers


@pytest.mark.parametrize("build", [pixart, flux])
def test_copies(build):
    stock.check_copies(*build())


@pytest.mark.parametrize(
    "build", [cross_attention, *(pytest.param(build, marks=pytest.mark.slow) for build in (unet, flux, hunyuan_video))]
)
def test_compiles_whole(build):
    model, run = build()
    if build is not cross_attention:
        model.enable_gradient_checkpointing()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    stock.check_compiled(model, run, lambda model: run(compiled))


@pytest.mark.slow
def test_repeated_blocks_share_one_compilation():
    model, run = flux()
    torch._dynamo.reset()
    counter = CompileCounter()
    attnmask.enable(model).compile_repeated_blocks(fullgraph=True, backend=counter)
    run(model)
    assert counter.frame_count == 2  # two blocks with two streams, and one with a single stream


def test_export():
    layer, inputs = cross_attention()[0], (randn(2, 5, 16), randn(2, 11, 16), randn(2, 1, 11))
    expected = layer(*inputs)
    program = torch.export.export(attnmask.enable(layer), inputs)
    assert "attnmask" in str(program.graph)
    torch.testing.assert_close(program.module()(*inputs), expected)


@pytest.mark.slow
def test_example():
    stock.run_example("cross_diffusers.py")
