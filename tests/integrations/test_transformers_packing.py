"""Packed rows give the logits, loss and gradients of their samples run apart."""

import copy

import pytest
import torch

import attnmask
from tests.integrations.stock import DEVICE, OpCounts, assert_as_accurate, assert_same, profiled_counts
from tests.integrations.transformers_cases import (
    FLAT,
    PACKED,
    PADDED,
    WAYS,
    additive,
    assert_as_apart,
    assert_same_values,
    attnmask_runs,
    cache_keyword,
    causal_pairs,
    results,
    run_apart,
    tiny,
    tiny_pair,
    tokens_like,
    transformers,
    with_images,
)


def run_packed(model, tokens, way):
    ids, describe = WAYS[way]
    with attnmask_runs(dense=way.startswith("4D")) as counts:
        output = model(**{"input_ids": tokens, "labels": tokens, **describe(tokens, ids)})
    assert counts["_pack" if way.startswith("4D") else "_plan"] == 1
    return output


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_each_way_to_pack(kind, way):
    stock, model = tiny_pair(kind)
    ids = WAYS[way][0]
    tokens = tokens_like(ids)
    assert_as_apart(stock, model, run_packed(model, tokens, way), tokens, ids)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_pretrained_models(name):
    """In fp32, some of stock SmolLM2's own gradients are off by 5e-4, so both are measured against fp64."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    model, exact = attnmask.enable(copy.deepcopy(stock.to(DEVICE))), copy.deepcopy(stock).double()
    text = "The river rose in the night, and by morning the whole town had moved up the hill to wait. " * 2
    text = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0].to(DEVICE)
    for ids, ways in ((PACKED, ["ids", "4D bool", "4D additive"]), (FLAT, ["positions", "collator"])):
        tokens, apart = text[: ids.numel()].view(ids.shape), []
        for each in (stock, exact):
            logits, loss = run_apart(each, tokens, ids)
            apart.append(results(each, logits[ids != 0], loss))
        for way in ways:
            output = run_packed(model, tokens, way)
            assert_same_values(output.loss, apart[0]["loss"])
            assert_as_accurate(results(model, output.logits[ids != 0], output.loss), *apart)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma2", {}),
        ("gpt_oss", {}),
        ("llama4_text", {"no_rope_layers": [1, 0]}),
        ("opt", {}),
        ("roberta", {"is_decoder": True}),
    ],
)
def test_windows_chunks_and_positions_restart_in_each_sample(kind, options):
    stock, model = tiny_pair(kind, **options)
    tokens = tokens_like(PACKED)
    with attnmask_runs():
        output = model(tokens, attention_mask=PACKED, labels=tokens)
    assert_as_apart(stock, model, output, tokens, PACKED)


@pytest.mark.parametrize("kind", ["bert", "modernbert", "roberta"])
def test_encoders_keep_each_samples_first_label(kind):
    stock, model = tiny_pair(kind, "MaskedLM")
    tokens, live = tokens_like(PACKED), PACKED != 0
    tokens[0, 6] = model.config.pad_token_id  # which RoBERTa does not count
    output = model(tokens, PACKED, labels=tokens.masked_fill(~live, -100))
    logits = run_apart(stock, tokens, PACKED)[0][live]
    assert_same_values(output.logits[live], logits)
    assert_same_values(output.loss, torch.nn.functional.cross_entropy(logits, tokens[live]))


@pytest.mark.parametrize("kind", ["gemma3", "llava"])
def test_samples_with_images(kind):
    ids = torch.tensor([[1] * 6 + [2] * 7 + [0]], device=DEVICE)
    stock, model, inputs = with_images(kind, ids, [(0, 2), (0, 6)])
    with attnmask_runs():
        logits = model(**inputs, attention_mask=ids).logits
    for image, sample in enumerate((slice(0, 6), slice(6, 13))):
        alone = {name: x[image : image + 1] if name == "pixel_values" else x[:, sample] for name, x in inputs.items()}
        assert_same_values(logits[:, sample], stock(**alone).logits)


@pytest.mark.parametrize("mask", [PADDED, PADDED.bool(), causal_pairs(PADDED)], ids=["long", "bool", "4D"])
@pytest.mark.parametrize("kind", ["gpt2", "opt"])
def test_a_plain_mask_keeps_stocks_positions_and_labels(kind, mask):
    stock, model = tiny_pair(kind)
    stock.set_attn_implementation("sdpa")  # which also gives zeros to a query that sees nothing
    tokens = tokens_like(PADDED)
    inputs = {"attention_mask": mask, "labels": tokens}
    if kind == "opt" and mask.dim() == 4:
        inputs["position_ids"] = attnmask.position_ids(PADDED)
    found, expected = (each(tokens, **inputs) for each in (model, stock))
    assert_same(results(model, found.logits, found.loss), results(stock, expected.logits, expected.loss))


def test_other_4d_masks_are_used_as_given():
    stock, model = tiny_pair("gpt2")
    tokens = tokens_like(PADDED)
    pairs = (torch.rand(3, 1, 14, 14, device=DEVICE) < 0.5) | torch.eye(14, dtype=torch.bool, device=DEVICE)
    mask = additive(pairs) + torch.randn(3, 4, 14, 14, device=DEVICE)
    assert_same_values(model(tokens, attention_mask=mask).logits, stock(tokens, attention_mask=mask).logits)
    found, expected = model(tokens, attention_mask=pairs), stock(tokens, attention_mask=additive(pairs))
    assert_same_values(found.logits, expected.logits)
    with pytest.raises(TypeError, match=r"use \.bool\(\)"):
        model(tokens, attention_mask=pairs.long())


def test_embeddings_and_shifted_labels():
    stock, model = tiny_pair("gpt2")
    tokens = tokens_like(PACKED)
    shifted = torch.nn.functional.pad(tokens, (-1, 1), value=-100)
    embeddings = model.get_input_embeddings()(tokens)
    output = model(inputs_embeds=embeddings, attention_mask=PACKED, labels=tokens, shift_labels=shifted)
    assert_as_apart(stock, model, output, tokens, PACKED)


def test_the_router_loss_weighs_samples_alike():
    stock, model = tiny_pair("mixtral", output_router_logits=True)
    ids = torch.tensor([[1] * 7 + [5] * 7], device=DEVICE)
    tokens = tokens_like(ids)
    assert_same_values(model(tokens, attention_mask=ids).aux_loss, stock(tokens.view(2, 7)).aux_loss)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
@torch.no_grad()
def test_ids_continue_a_cache(kind, static):
    stock, model = tiny_pair(kind)
    tokens = tokens_like(PACKED)
    cache = transformers.StaticCache(model.config, 20) if static else transformers.DynamicCache(config=model.config)
    steps = [
        model(tokens[:, first:last], attention_mask=PACKED[:, :last], **{cache_keyword(model): cache}).logits
        for first, last in ((0, 7), (7, 8), (8, 14))
    ]
    assert_same_values(torch.cat(steps, 1)[PACKED != 0], run_apart(stock, tokens, PACKED)[0][PACKED != 0])


@pytest.mark.parametrize(("way", "static"), [("ids", False), ("ids", True), ("positions", False), ("4D bool", False)])
@torch.no_grad()
def test_a_packed_cache_needs_its_ids(way, static):
    model = attnmask.enable(tiny("llama")).cpu()
    ids, describe = WAYS[way]
    tokens, ones = tokens_like(ids).cpu(), torch.ones(len(ids), 15, dtype=torch.long)
    cache = transformers.StaticCache(model.config, 20) if static else transformers.DynamicCache(config=model.config)
    past = {cache_keyword(model): cache}
    model(tokens, **{name: x.cpu() for name, x in describe(tokens, ids).items()}, **past)
    for mask in (None, ones):
        with pytest.raises(ValueError, match="cache holds packed samples"):
            model(tokens[:, :1], attention_mask=mask, **past)
    with pytest.raises(ValueError, match="cache holds packed samples"):
        model.generate(ones, **past, max_new_tokens=1)
    if static:
        cache.reset()
        model(tokens, **past)
        assert model(tokens[:, :1], **past).logits.isfinite().all()


@pytest.mark.parametrize("step", [2, 0.5, "jump"])
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_positions_that_rise_are_one_sample(kind, step):
    stock, model = tiny_pair(kind, **({"layer_types": ["conv", "full_attention"]} if kind == "lfm2" else {}))
    tokens, index = tokens_like(FLAT), torch.arange(14, device=DEVICE)[None]
    inputs = {"position_ids": index + 9 * (index > 5) if step == "jump" else index * step, "labels": tokens}
    found, expected = model(tokens, **inputs, use_cache=False), stock(tokens, torch.ones_like(tokens), **inputs)
    assert_same(results(model, found.logits, found.loss), results(stock, expected.logits, expected.loss))


@pytest.mark.parametrize("way", ["ids", "4D bool"])
def test_a_row_does_not_depend_on_the_others(way):
    stock, model = tiny_pair("gpt2")
    ids = torch.cat([FLAT, PADDED[2:]])
    tokens = tokens_like(ids)
    logits = model(tokens, **WAYS[way][1](tokens, ids)).logits
    assert_same_values(logits[1:, 3:], stock(tokens[1:], attention_mask=ids[1:]).logits[:, 3:])
    assert_same_values(logits[:1], run_apart(stock, tokens[:1], FLAT)[0])


@pytest.mark.parametrize("offsets", [[0, 9, 5, 14], [5, 4, 5], [3, 4, 7], [0, 3, 4, 7], [0, 20], [0, 7, 28]])
def test_offsets_must_rise_from_0_to_the_end_of_each_row(offsets):
    model, offsets = attnmask.enable(tiny("llama")).cpu(), torch.tensor(offsets)
    with pytest.raises(ValueError, match="offsets that rise from 0"):
        model(tokens_like(PACKED[: 1 + (offsets[-1] == 28)]).cpu(), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


@pytest.mark.parametrize("ids", [[1, 1, 1, 2, 2, 1, 1, 1], [1, 1, 0, 0, 1, 1, 2, 2]])
def test_a_sample_in_two_runs_is_joined_up_or_refused(ids):
    ids = torch.tensor([ids])
    tokens, (stock, model) = tokens_like(ids), (x.cpu() for x in tiny_pair("gpt2"))
    assert_same_values(model(tokens, attention_mask=ids).logits[ids != 0], run_apart(stock, tokens, ids)[0][ids != 0])
    with pytest.raises(ValueError, match="several runs, and a shift"):
        model(tokens, attention_mask=ids, labels=tokens)
    with pytest.raises(ValueError, match=r"several runs, and .* window"):
        attnmask.enable(tiny("mistral")).cpu()(tokens, attention_mask=ids)


def test_a_sample_that_would_change_the_rotary_frequencies_is_refused():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    stock, model = tiny_pair("llama", rope_parameters=rope, max_position_embeddings=20)
    ids = 1 + torch.arange(40, device=DEVICE)[None] // 20
    tokens = tokens_like(ids)
    assert_as_apart(stock, model, model(tokens, attention_mask=ids, labels=tokens), tokens, ids)
    with pytest.raises(ValueError, match="over 20 tokens"):
        model(tokens, attention_mask=ids.roll(-1, 1).cummax(1).values)


def test_restarting_positions_after_a_cache_are_refused():
    _, model = tiny_pair("llama")
    tokens = tokens_like(FLAT)
    cache = {cache_keyword(model): model(tokens)[1]}
    with pytest.raises(ValueError, match="After a cache"):
        model(tokens, position_ids=attnmask.position_ids(FLAT), **cache)


@pytest.mark.parametrize(
    ("kind", "head", "options", "reason"),
    [
        ("lfm2", "CausalLM", {"layer_types": ["conv", "full_attention"]}, "mix tokens outside attention"),
        ("falcon_h1", "CausalLM", {}, "mix tokens outside attention"),
        ("mobilebert", "MaskedLM", {}, "mix tokens outside attention"),
        ("t5", "Seq2SeqLM", {}, "cross-attention"),
        ("llama", "SequenceClassification", {}, "one result for a whole row"),
        ("bart", "CausalLM", {}, "position_ids"),
        ("llama4_text", "CausalLM", {"floor_scale": 8}, "at most 7 tokens"),
    ],
)
@pytest.mark.parametrize("way", ["ids", "positions", "offsets", "seq_idx"])
def test_models_that_cannot_keep_samples_apart_refuse_them(kind, head, options, reason, way):
    model = attnmask.enable(tiny(kind, head, **options))
    ids, describe = WAYS[way]
    tokens = tokens_like(ids)
    with pytest.raises(ValueError, match=f"cannot take packed samples.*{reason}"):
        model(**{"input_ids": tokens, **describe(tokens, ids)})


@pytest.mark.parametrize("way", [*WAYS, "padded", "no mask"])
def test_no_value_reaches_the_host(way):
    """Meta tensors have no values to read. transformers may skip its reads for them, so ops are counted too."""
    ids, describe = WAYS.get(way, (PADDED, lambda x, ids: {"attention_mask": ids} if way == "padded" else {}))
    tokens = tokens_like(ids)
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False, **describe(tokens, ids)}
    model = attnmask.enable(tiny("llama4_text", no_rope_layers=[1, 0], num_hidden_layers=2))
    with OpCounts() as ops:
        # Two offset tensors are compared, and the CPU reads that result at once.
        model(**inputs | ({"cu_seq_lens_k": inputs["cu_seq_lens_q"]} if way == "offsets" else {}))
    assert not {"_local_scalar_dense", "nonzero", "is_nonzero", "equal"} & set(ops.counts)
    model.to("meta")(**{name: x.to("meta") if torch.is_tensor(x) else x for name, x in inputs.items()})


def test_each_kind_of_layer_is_planned_once_even_when_recomputed():
    model = attnmask.enable(tiny("gemma2", num_hidden_layers=4, layer_types=None)).train()
    model.gradient_checkpointing_enable()
    tokens = tokens_like(PACKED)
    with attnmask_runs() as counts:
        model(tokens, attention_mask=PACKED, labels=tokens).loss.backward()
    assert (counts["_plan"], counts["_fwd"], counts["_bwd"]) == (2, 8, 4)


@pytest.mark.parametrize(
    ("kind", "way", "checkpointed", "backend"),
    [
        ("llama", "ids", False, "aot_eager"),
        pytest.param("llama", "ids", False, "inductor", marks=pytest.mark.slow),
        pytest.param("gpt2", "ids", True, "aot_eager", marks=pytest.mark.slow),
        pytest.param("llama", "collator", False, "aot_eager", marks=pytest.mark.slow),
        pytest.param("gpt2", "4D additive", True, "aot_eager", marks=pytest.mark.slow),
        pytest.param("gemma2", "ids", False, "aot_eager", marks=pytest.mark.slow),
        pytest.param("llama4_text", "ids", False, "aot_eager", marks=pytest.mark.slow),
    ],
)
def test_compiles_whole(kind, way, checkpointed, backend):
    torch.compiler.reset()
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0) if kind == "gpt2" else {}
    stock, model = tiny_pair(kind, use_cache=False, **dropouts)
    model.loss_type = "ForCausalLM"  # GPT-2 logs a warning otherwise, which cannot be compiled
    if checkpointed:
        model.train().gradient_checkpointing_enable()
        model.disable_input_require_grads()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    ids, describe = WAYS[way]
    tokens = tokens_like(ids)
    compiled(**{"input_ids": tokens, "labels": tokens, **describe(tokens, ids)})
    ids = ids.flip(1) if way != "collator" else 5 - ids.flip(1)
    with torch.compiler.set_stance("fail_on_recompile"), profiled_counts() as counts:
        output = compiled(**{"input_ids": tokens, "labels": tokens, **describe(tokens, ids)})
    assert counts["_fwd"] == 2 and bool(counts["_pack"]) == way.startswith("4D")
    assert_as_apart(stock, model, output, tokens, ids)


@pytest.mark.slow
def test_new_lengths_compile_nothing():
    torch.compiler.reset()
    stock, model = tiny_pair("mistral", use_cache=False)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((14, "default"), (11, "fail_on_recompile"), (9, "fail_on_recompile")):
        ids = PACKED[:, :length].clone()
        tokens = tokens_like(ids)
        with torch.compiler.set_stance(stance):
            output = compiled(tokens, attention_mask=ids, labels=tokens)
        assert_as_apart(stock, model, output, tokens, ids)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["text model", "broken graph"])
def test_packing_crosses_the_edge_of_a_compiled_region(part):
    torch.compiler.reset()
    stock, model = tiny_pair("llama", use_cache=False)
    if part == "text model":
        model.model.compile(fullgraph=True, backend="eager")
    else:
        model.model.embed_tokens.register_forward_hook(lambda *call: torch._dynamo.graph_break())
        model.compile(backend="eager")
    for ids in (PACKED, PACKED.flip(1)):
        tokens = tokens_like(ids)
        assert_as_apart(stock, model, model(tokens, attention_mask=ids, labels=tokens), tokens, ids)
