"""Tiny random models match eager attention in both passes, or raise."""

import pytest
import torch

import attnmask
from tests.integrations.stock import DEVICE, assert_same, both_passes, check_switch
from tests.integrations.transformers_cases import (
    PACKED,
    PADDED,
    assert_same_values,
    attnmask_runs,
    run_apart,
    tiny,
    tiny_pair,
    tokens_like,
    with_images,
)

LIVE = PADDED.bool()
DECODERS = {
    "biogpt": {},
    "cohere2": {},
    "deepseek_v3": {},
    "gemma": {},
    "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    "gemma3_text": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode": {},
    "gpt_neox": {},
    "gpt_oss": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama": {},
    "llama4_text": {"no_rope_layers": [1, 0]},
    "mistral": {},
    "mixtral": {},
    "olmo2": {},
    "opt": {},
    "phi": {},
    "phi3": {},
    "qwen2": {},
    "qwen2_moe": {},
    "qwen3": {},
}


def assert_as_eager(stock, model, run, dense=False):
    with attnmask_runs(dense) as counts:
        found = both_passes(model, run)
    assert counts["_bwd"] == counts["_fwd"]
    assert_same(found, both_passes(stock, run))


@pytest.mark.parametrize("kind", DECODERS)
def test_decoders(kind):
    tokens = tokens_like(PADDED)
    assert_as_eager(*tiny_pair(kind, **DECODERS[kind]), lambda m: m(tokens, attention_mask=PADDED).logits[LIVE])


@pytest.mark.parametrize("kind", ["bert", "distilbert", "electra", "modernbert", "roberta"])
def test_encoders_match_on_padding_too(kind):
    tokens = tokens_like(PADDED).masked_fill(~LIVE, 1)
    seen = LIVE if kind == "modernbert" else slice(None)  # its window leaves some padding with nothing to see
    assert_as_eager(*tiny_pair(kind, "MaskedLM"), lambda m: m(tokens, attention_mask=PADDED).logits[seen])


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_encoder_decoders(kind):
    inputs = {"input_ids": tokens_like(PADDED), "attention_mask": PADDED, "labels": tokens_like(PADDED[:, :5])}
    stock, model = tiny_pair(kind, "Seq2SeqLM")
    assert_as_eager(stock, model, lambda m: m(**inputs).logits)
    with attnmask_runs() as counts:
        model(**inputs)
    assert counts["_fwd"] == 6


def test_whisper():
    inputs = {"input_features": torch.randn(3, 8, 22, device=DEVICE), "decoder_input_ids": tokens_like(PADDED)}
    pair = tiny_pair("whisper", "SpeechSeq2Seq", max_source_positions=11)
    assert_as_eager(*pair, lambda m: m(**inputs, decoder_attention_mask=PADDED).logits[LIVE])


@pytest.mark.parametrize("kind", ["dinov2", "vit"])
def test_image_models(kind):
    images = torch.randn(2, 3, 8, 8, device=DEVICE)
    assert_as_eager(*tiny_pair(kind, ""), lambda m: m(images).last_hidden_state)


@pytest.mark.slow
def test_a_checkpoint_around_a_vision_tower_compiles():
    torch.compiler.reset()
    stock, model = tiny_pair("clip_vision_model", "")
    images = torch.randn(2, 3, 8, 8, device=DEVICE)

    def run(tower):
        return torch.utils.checkpoint.checkpoint(lambda x: tower(x)[0], images, use_reentrant=False)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    try:
        expected = both_passes(stock, compiled)
    except torch._dynamo.exc.Unsupported:
        pytest.skip("this version of transformers has a side effect of its own there")
    assert_same(both_passes(model, compiled), expected)


def test_clip():
    inputs = {"input_ids": tokens_like(PADDED[:2]), "pixel_values": torch.randn(3, 3, 8, 8, device=DEVICE)}
    assert_as_eager(*tiny_pair("clip", ""), lambda m: m(**inputs, attention_mask=PADDED[:2]).logits_per_text)


@pytest.mark.parametrize("window", [3, 6])
def test_gemma3_sees_each_image_both_ways(window):
    text = {"sliding_window": window}
    stock, model, inputs = with_images("gemma3", PADDED, [(0, 1), (0, 8), (1, 2), (2, 5)], text_config=text)
    assert_as_eager(stock, model, lambda m: m(**inputs, attention_mask=PADDED).logits[LIVE])


@pytest.mark.parametrize(("text", "window"), [("gemma", None), ("gemma2", 64), ("gemma2", 4)])
def test_paligemma_sees_its_prefix_both_ways(text, window):
    config = {"model_type": text, **({"sliding_window": window} if window else {})}
    stock, model, inputs = with_images("paligemma", PADDED, [(0, 0), (1, 0), (2, 3)], text_config=config)
    suffix = (PADDED.cumsum(1) > 6) * PADDED
    run = lambda m: m(**inputs, attention_mask=PADDED, token_type_ids=suffix).logits[LIVE]  # noqa: E731
    assert_as_eager(stock, model, run, dense=window == 4)  # a prefix that outreaches the window fits no rule


def test_a_two_way_block_in_two_runs_is_refused():
    _, model, inputs = with_images("paligemma", PADDED[:1], [(0, 0)])
    with pytest.raises(ValueError, match="must be one run"):
        model.cpu()(inputs["input_ids"].cpu(), token_type_ids=torch.tensor([[0] * 6 + [1] * 3 + [0] * 2 + [1] * 3]))


def test_qwen2_vl_keeps_its_positions_on_three_axes():
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
    stock, model, inputs = with_images("qwen2_vl", PADDED, [(0, 1), (2, 5)], text_config=rope)
    inputs["pixel_values"] = inputs["pixel_values"].view(8, 48)
    inputs["image_grid_thw"] = torch.tensor([[1, 2, 2]] * 2, device=DEVICE)
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).int()
    assert_as_eager(stock, model, lambda m: m(**inputs, attention_mask=PADDED).logits[LIVE])
    with pytest.raises(ValueError, match="pass position_ids"):
        model(tokens_like(PACKED), attention_mask=PACKED)
    tokens, positions = tokens_like(PACKED), attnmask.position_ids(PACKED)
    logits = model(tokens, attention_mask=PACKED, position_ids=positions.expand(3, -1, -1)).logits
    assert_same_values(logits[PACKED != 0], run_apart(stock, tokens, PACKED)[0][PACKED != 0])


def test_a_decoder_made_bidirectional():
    tokens = tokens_like(PADDED)
    assert_as_eager(*tiny_pair("mistral"), lambda m: m(tokens, is_causal=False).logits)
    assert_as_eager(*tiny_pair("llama"), lambda m: m(tokens, is_causal=False).logits)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_no_attention_of_torchs_runs_and_disable_leaves_no_trace(kind):
    tokens = tokens_like(PADDED)
    extra = {"decoder_input_ids": tokens} if kind == "t5" else {}
    model = tiny(kind, "", implementation=None)
    check_switch(model, lambda m: m(tokens[:2], attention_mask=PADDED[:2], **{k: v[:2] for k, v in extra.items()})[0])


def test_attention_dropout_applies_in_training_only():
    _, model = tiny_pair("llama", attention_dropout=0.5)
    tokens = tokens_like(PADDED)
    assert torch.equal(model(tokens).logits, model(tokens).logits)
    assert not torch.allclose(model.train()(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize(("kind", "message"), [("bloom", "computes attention itself"), ("mamba", "holds no attention")])
def test_models_that_bypass_the_interface_are_refused(kind, message):
    with pytest.raises(ValueError, match=message):
        attnmask.enable(tiny(kind))


@pytest.mark.parametrize("kind", ["doge", "git"])
def test_models_that_compute_with_their_mask_raise(kind):
    with pytest.raises((TypeError, AttributeError), match="attnmask cannot serve it"):
        tiny_pair(kind)[1](tokens_like(PADDED), attention_mask=PADDED)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_attention_weights_are_refused(kind):
    with pytest.raises(ValueError, match="output_attentions needs eager"):
        tiny_pair(kind)[1](tokens_like(PADDED), output_attentions=True)
