"""`generate` and caches."""

import inspect

import pytest
import torch

import attnmask
from tests.integrations.stock import DEVICE
from tests.integrations.transformers_cases import (
    PACKED,
    assert_same_values,
    attnmask_runs,
    cache_keyword,
    tiny_pair,
    tokens_like,
    transformers,
    with_images,
)

LEFT_PADDED = torch.tensor([[1] * 7, [0] * 2 + [1] * 5], device=DEVICE)
SEARCHES = {
    "dynamic": {},
    "beams": {"num_beams": 2},
    "static": {"cache_implementation": "static", "disable_compile": True},
    "no cache": {"use_cache": False},
}


def assert_generates_alike(stock, model, **inputs):
    options = {"max_new_tokens": 4, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    with attnmask_runs():
        found = model.generate(**inputs, **options)
    expected = stock.generate(**inputs, **options)
    assert torch.equal(found.sequences, expected.sequences)
    assert_same_values(torch.stack(found.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("llama", {}),
        ("mistral", {}),
        ("gemma2", {"sliding_window": 9}),  # the window fills on the way
        ("llama4_text", {"no_rope_layers": [1, 0]}),
    ],
)
def test_left_padding(kind, options, search):
    chunked_mask = inspect.signature(transformers.masking_utils.create_chunked_causal_mask)
    if (kind, search) == ("llama4_text", "static") and "block_sequence_ids" not in chunked_mask.parameters:
        pytest.skip("this version of transformers cannot generate from Llama 4 with a static cache")
    inputs = {"input_ids": tokens_like(LEFT_PADDED), "attention_mask": LEFT_PADDED}
    assert_generates_alike(*tiny_pair(kind, **options), **inputs, **SEARCHES[search])


@pytest.mark.parametrize("search", ["dynamic", "static"])
def test_no_mask(search):
    assert_generates_alike(*tiny_pair("gpt_oss"), inputs=tokens_like(LEFT_PADDED), **SEARCHES[search])


@pytest.mark.parametrize("search", ["beams", "static"])
def test_an_encoder_decoder(search):
    inputs = {"input_ids": tokens_like(LEFT_PADDED), "attention_mask": LEFT_PADDED}
    assert_generates_alike(*tiny_pair("t5", "Seq2SeqLM"), **inputs, **SEARCHES[search])


@pytest.mark.parametrize("search", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["gemma3", "paligemma"])
def test_images(kind, search):
    stock, model, inputs = with_images(kind, LEFT_PADDED, [(0, 0), (1, 2)])
    inputs.setdefault("token_type_ids", torch.zeros_like(LEFT_PADDED))
    assert_generates_alike(stock, model, **inputs, attention_mask=LEFT_PADDED, **SEARCHES[search])


def test_a_draft_model():
    stock, model = tiny_pair("llama")
    tokens = tokens_like(LEFT_PADDED[:1])
    found = model.generate(tokens, assistant_model=tiny_pair("llama")[1], max_new_tokens=5)
    assert torch.equal(found, stock.generate(tokens, max_new_tokens=5))


@pytest.mark.slow
def test_a_compiled_static_step_is_not_recompiled():
    torch.compiler.reset()
    stock, model = tiny_pair("llama")
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    options = {"attention_mask": LEFT_PADDED, "max_new_tokens": 6, "eos_token_id": None, **SEARCHES["static"]}
    tokens = tokens_like(LEFT_PADDED)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert torch.equal(model.generate(tokens, **options), stock.generate(tokens, **options))


@pytest.mark.parametrize(
    "packing",
    [{"attention_mask": PACKED}, {"position_ids": attnmask.position_ids(PACKED)}, {"branch_ids": PACKED}],
    ids=lambda packing: next(iter(packing)),
)
def test_packed_prompts_are_refused(packing):
    with pytest.raises(ValueError, match=r"generate\(\) continues one prompt"):
        tiny_pair("llama")[1].generate(tokens_like(PACKED), **packing, max_new_tokens=1)


def test_another_model_may_take_packed_samples_during_generation():
    scorer, tokens = tiny_pair("gpt2")[1], tokens_like(PACKED)
    losses = [scorer(tokens, attention_mask=PACKED, labels=tokens).loss]

    def score(input_ids, scores):
        losses.append(scorer(tokens, attention_mask=PACKED, labels=tokens).loss)
        return scores

    tiny_pair("llama")[1].generate(tokens, logits_processor=[score], max_new_tokens=1)
    assert_same_values(losses[1], losses[0])


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_llava_with_phi_continues_from_its_cache(static):
    mask = torch.ones(1, 14, dtype=torch.long, device=DEVICE)
    stock, model, inputs = with_images("llava", mask, [(0, 1)], text_config={"model_type": "phi", "head_dim": 8})
    assert type(model.model.language_model).__name__ == "PhiModel"
    tokens = inputs["input_ids"]
    cache = transformers.StaticCache(model.config, 20) if static else transformers.DynamicCache(config=model.config)
    past = {cache_keyword(model): cache}
    model(tokens[:, :11], inputs["pixel_values"], mask[:, :11], **past)
    if not static or DEVICE == "cpu":  # a static cache keeps its length on the device
        with pytest.raises(ValueError, match=r"covers 3 tokens but there are 14: 11 cached and 3 new.*image"):
            model(tokens[:, 11:], attention_mask=mask[:, 11:], **past)
    with attnmask_runs():
        logits = model(tokens[:, 11:], attention_mask=mask, **past).logits
    assert_same_values(logits, stock(**inputs).logits[:, 11:])
