"""Switching a model, and living with the tools around it."""

import copy
import inspect
import runpy
import subprocess
import sys

import pytest
import torch

import attnmask
from tests.integrations.stock import DEVICE, ROOT, check_copies, forward_calls
from tests.integrations.transformers_cases import (
    PACKED,
    assert_as_apart,
    assert_same_values,
    attnmask_runs,
    run_apart,
    tiny,
    tiny_config,
    tiny_pair,
    transformers,
    with_images,
)

TOKENS = torch.arange(5, 33, device=DEVICE).view(2, 14)


def run(model):
    return model(TOKENS).logits


def packed_loss(model):
    return model(TOKENS, attention_mask=PACKED, labels=TOKENS).loss


def assert_packs(model, stock):
    with attnmask_runs():
        assert_same_values(packed_loss(model), run_apart(stock, TOKENS, PACKED)[1])


def test_enable_and_disable_can_be_repeated():
    stock = tiny("gpt2", implementation="sdpa")
    model = copy.deepcopy(stock)
    assert attnmask.enable(attnmask.enable(model)) is model
    assert_packs(model, stock)
    assert attnmask.disable(attnmask.disable(model)) is model
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(packed_loss(model), packed_loss(stock))
    attnmask.enable(model).set_attn_implementation("eager")
    assert not forward_calls(model, run)
    with pytest.raises(ValueError, match="branch_ids needs attnmask"):
        model(TOKENS, branch_ids=PACKED)
    assert_packs(attnmask.enable(model), stock)


def test_parts_and_wholes():
    stock = tiny("gpt2")
    model = copy.deepcopy(stock)
    attnmask.enable(model.transformer)
    assert_packs(attnmask.enable(model), stock)
    attnmask.enable(model.transformer)
    assert_packs(model, stock)
    with pytest.raises(ValueError, match="part of a larger model"):
        attnmask.disable(model.transformer)
    assert not forward_calls(attnmask.disable(model), run)


def test_what_is_no_model_is_refused():
    with pytest.raises(ValueError, match="holds no attention"):
        attnmask.enable(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="Of a pipeline"):
        attnmask.enable("gpt2")


def test_a_refusal_switches_nothing():
    models = torch.nn.ModuleList([tiny("llama"), tiny("bloom")])
    before = [set(vars(module)) for module in models.modules()]
    with pytest.raises(ValueError, match="BloomForCausalLM computes attention itself"):
        attnmask.enable(models)
    assert [set(vars(module)) for module in models.modules()] == before
    assert not forward_calls(models[0], run)


def test_a_model_that_shares_the_config_is_left_alone():
    config = tiny_config("llama")
    model, other = (transformers.LlamaForCausalLM(config).to(DEVICE) for _ in range(2))
    attnmask.enable(model)
    assert forward_calls(model, run) and not forward_calls(other, run)
    assert attnmask.disable(model).config is config
    attnmask.enable(model).resize_token_embeddings(70, mean_resizing=False)
    assert attnmask.disable(model).config.vocab_size == 70


def test_copies():
    check_copies(tiny("llama"), run)
    stock, model = tiny_pair("gpt2")
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert_packs(twin, stock)


def test_a_data_parallel_replica_runs_its_own_layers():
    stock, model = tiny_pair("llama")
    replica = model._replicate_for_data_parallel()
    assert_packs(replica, stock)
    replica.lm_head = torch.nn.Linear(32, 3, device=DEVICE)
    assert run(replica).shape[-1] == 3


def test_a_saved_model_is_stock_until_loaded_by_name(tmp_path):
    stock, model = tiny_pair("gpt2")
    model.save_pretrained(tmp_path)
    assert all(b"attnmask" not in file.read_bytes() for file in tmp_path.iterdir())
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert not forward_calls(load(tmp_path).to(DEVICE), run)
    assert_packs(load(tmp_path, attn_implementation="attnmask").to(DEVICE), stock)


def test_set_by_name():
    stock, model = tiny_pair("gpt2")
    attnmask.disable(model).set_attn_implementation("attnmask")
    assert_packs(model, stock)
    t5 = tiny("t5", "Seq2SeqLM")
    t5.set_attn_implementation("attnmask")
    assert forward_calls(t5, lambda m: m(TOKENS, labels=TOKENS)) == 6


def test_only_the_text_model_by_name():
    stock, model, inputs = with_images("llava", TOKENS, [(0, 1)])
    attnmask.disable(model).set_attn_implementation({"text_config": "attnmask"})
    assert forward_calls(model, lambda m: m(**inputs)) == 2
    assert_packs(model, stock)


@pytest.mark.parametrize(("kind", "message"), [("bloom", "computes attention itself"), ("mamba", "has no attention")])
def test_unserved_models_are_refused_by_name_too(kind, message):
    with pytest.raises(ValueError, match=message):
        run(tiny(kind, implementation="attnmask"))


def test_editing_the_config_is_not_enough():
    tiny_pair("llama")
    model = tiny("llama")
    model.config._attn_implementation = "attnmask"
    with pytest.raises(RuntimeError, match=r"Call attnmask\.enable"):
        packed_loss(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import attnmask, sys; assert 'transformers' not in sys.modules; from transformers import GPT2Model",
        "from transformers import GPT2Model; import attnmask",
    ],
)
def test_a_plain_import_offers_the_name(imports):
    code = f"""{imports}; import torch
config = GPT2Model.config_class(n_layer=1, n_embd=24, attn_implementation="attnmask")
out = GPT2Model(config).eval()(torch.tensor([[5, 6, 5, 6]]), attention_mask=torch.tensor([[1, 1, 2, 2]]))[0]
torch.testing.assert_close(out[:, :2], out[:, 2:])
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize("enable_first", [False, True])
def test_lora(enable_first):
    peft = pytest.importorskip("peft")
    base = attnmask.enable(tiny("llama")) if enable_first else tiny("llama")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    stock = copy.deepcopy(model)
    attnmask.disable(stock)
    model = model if enable_first else attnmask.enable(model)
    assert_as_apart(stock, model, model(TOKENS, attention_mask=PACKED, labels=TOKENS), TOKENS, PACKED)


@pytest.mark.parametrize("enable_first", [False, True])
def test_offloading_hooks_outlive_enable_and_disable(enable_first):
    accelerate = pytest.importorskip("accelerate")
    stock = tiny("llama")
    model = copy.deepcopy(stock)
    accelerate.cpu_offload(attnmask.enable(model) if enable_first else model, torch.device(DEVICE))
    assert_packs(model if enable_first else attnmask.enable(model), stock)
    assert not forward_calls(attnmask.disable(model), run)
    assert_same_values(run(model), run(stock))


def test_the_signature_is_kept():
    stock, model = tiny_pair("llama")
    assert set(inspect.signature(model.forward).parameters) == {
        *inspect.signature(stock.forward).parameters,
        "branch_ids",
    }


def test_mixed_precision_wraps_and_unwraps():
    accelerate = pytest.importorskip("accelerate")
    stock, model = tiny_pair("llama")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    try:
        loss = packed_loss(accelerator.prepare(model))
        torch.testing.assert_close(loss, run_apart(stock, TOKENS, PACKED)[1], rtol=1e-2, atol=0)
        assert_packs(accelerator.unwrap_model(model, keep_fp32_wrapper=False), stock)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize(
    "name", [pytest.param("packing_transformers.py", marks=pytest.mark.slow), "cache_llava.py", "shared_prefix.py"]
)
def test_examples(name, capsys):
    """Each example asserts its own results."""
    runpy.run_path(str(ROOT / "examples" / name))
    assert "difference" in capsys.readouterr().out
