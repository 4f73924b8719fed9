"""Packing holds under whatever wraps, subclasses or extends a model, or the call raises."""

import copy
import functools
import subprocess
import sys
import types

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
    offload_wrapper,
)

import attnmask
from tests.integrations.stock import DEVICE, ROOT, assert_same, both_passes
from tests.integrations.transformers_cases import (
    FLAT,
    PACKED,
    PADDED,
    WAYS,
    assert_as_apart,
    assert_same_values,
    run_apart,
    tiny,
    tiny_config,
    tiny_pair,
    transformers,
)

TOKENS = torch.arange(5, 33, device=DEVICE).view(2, 14)
BRANCHES = torch.tensor([[0] * 6 + [1] * 3 + [2] * 5], device=DEVICE)
WRAPPERS = {
    "checkpoint": checkpoint_wrapper,
    "reentrant": functools.partial(checkpoint_wrapper, checkpoint_impl=CheckpointImpl.REENTRANT),
    "offloaded": lambda x: offload_wrapper(checkpoint_wrapper(x)),
}


def arguments(way):
    ids, describe = WAYS[way]
    tokens = TOKENS[: len(ids)]
    return {"input_ids": tokens, "labels": tokens, **describe(tokens, ids)}


def assert_packs(stock, model, way="ids"):
    ids = WAYS[way][0]
    assert_as_apart(stock, model, model(**arguments(way)), TOKENS[: len(ids)], ids)


@pytest.mark.parametrize("way", ["ids", "positions", "offsets", "4D bool", "branches"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_checkpoint_around_the_backbone(wrapper, way):
    _, plain = tiny_pair("llama", use_cache=False)
    model = copy.deepcopy(plain)
    inputs = {"input_ids": TOKENS[:1], "labels": TOKENS[:1], "branch_ids": BRANCHES}
    inputs = inputs if way == "branches" else arguments(way)
    tokens = inputs.pop("input_ids")

    class Boxed(nn.Module):  # a reentrant checkpoint returns tensors alone
        def __init__(self, inner, change):
            super().__init__()
            self.inner, self.change = inner, change

        def forward(self, **kwargs):
            return self.change(self.inner(**kwargs))

    backbone = WRAPPERS[wrapper](Boxed(model.model, lambda x: x[0]))
    model.model = Boxed(backbone, transformers.modeling_outputs.BaseModelOutputWithPast)
    embeddings = plain.get_input_embeddings()(tokens).detach().requires_grad_()
    found, expected = (both_passes(x, lambda m: m(inputs_embeds=embeddings, **inputs).loss) for x in (model, plain))
    assert_same(dict(zip(expected, found.values(), strict=True)), expected)


def subclass(forward, kind="llama", **members):
    stock = tiny(kind)
    model = type("Mine", (type(stock),), {"forward": forward, **members})(copy.deepcopy(stock.config)).to(DEVICE)
    model.load_state_dict(stock.state_dict())
    return stock, attnmask.enable(model.eval())


@pytest.mark.parametrize("required", [False, True])
def test_each_call_of_a_backbone_follows_its_own_mask(required):
    def twice(self, input_ids, attention_mask, other):
        return tuple(self.lm_head(self.transformer(input_ids, attention_mask=x)[0]) for x in (attention_mask, other))

    def optional(self, input_ids, attention_mask=None, other=None):
        return twice(self, input_ids, attention_mask, other)

    stock, model = subclass(twice if required else optional, "gpt2")
    for masks in ((PACKED, PACKED.flip(1)), (PACKED, PADDED[:2]), (PADDED[:2], PACKED)):
        for logits, ids in zip(model(TOKENS, *masks), masks, strict=True):
            assert_same_values(logits[ids != 0], run_apart(stock, TOKENS, ids)[0][ids != 0])


@pytest.mark.parametrize("mask", [None, torch.ones_like(PACKED), PACKED.flip(1)], ids=["none", "ones", "other ids"])
def test_a_subclass_may_hand_its_own_ids_to_super(mask):
    class Mine(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, attention_mask=None, segment_ids=None, targets=None):
            return super().forward(input_ids, attention_mask=segment_ids, labels=targets)

    stock = tiny("gpt2")
    model = Mine(stock.config).to(DEVICE).eval()
    model.load_state_dict(stock.state_dict())
    assert_as_apart(stock, model, attnmask.enable(model)(TOKENS, mask, PACKED, TOKENS), TOKENS, PACKED)


@pytest.mark.parametrize("part", ["head", "backbone"])
@pytest.mark.parametrize("how", ["super", "parent by name", "assigned"])
def test_a_forward_that_names_no_argument(how, part):
    stock = tiny("gpt2")
    model = copy.deepcopy(stock)
    module = model if part == "head" else model.transformer
    parent = type(module)

    class Mine(parent):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs) if how == "super" else parent.forward(self, *args, **kwargs)

    module.__class__ = parent if how == "assigned" else Mine
    attnmask.enable(model)
    if how == "assigned":
        inner = module.forward
        module.forward = lambda *args, **kwargs: inner(*args, **kwargs)
    assert_as_apart(stock, model, model(TOKENS, attention_mask=PACKED, labels=TOKENS), TOKENS, PACKED)


def own_loss(self, input_ids=None, attention_mask=None, labels=None, **kwargs):
    logits = self.lm_head(self.model(input_ids, attention_mask, **kwargs)[0])
    loss = None if labels is None else nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
    return transformers.modeling_outputs.CausalLMOutput(loss, logits)


@pytest.mark.parametrize("way", ["ids", "positions"])
@pytest.mark.parametrize("change", ["backbone alone", "forward", "class's forward", "stock head", "enabled head"])
def test_labels_are_cut_however_the_head_came_to_be(change, way, monkeypatch):
    stock = tiny("llama")
    model = copy.deepcopy(stock)
    if change == "backbone alone":
        attnmask.enable(model.model)
    elif change.endswith("head"):
        backbone = attnmask.enable(copy.deepcopy(stock)).model
        (attnmask.enable(model) if change == "enabled head" else model).model = backbone
    elif change == "forward":
        attnmask.enable(model).forward = types.MethodType(own_loss, model)
        model.forward(**arguments(way)).loss.backward()  # as PEFT calls it
        assert_same_values(model.forward(**arguments(way)).loss, model(**arguments(way)).loss)
    else:
        attnmask.enable(model)
        monkeypatch.setattr(type(stock), "forward", own_loss)
    assert_packs(stock, model, way)


def test_a_stock_head_that_pools_an_enabled_backbone_refuses():
    model = tiny("llama", "SequenceClassification")
    attnmask.enable(model.model)
    with pytest.raises(ValueError, match="one result for a whole row"):
        model(TOKENS, attention_mask=PACKED)


def test_a_stock_head_does_not_generate_from_packed_prompts():
    model = tiny("llama")
    attnmask.enable(model.model)
    with pytest.raises(ValueError, match="continues one prompt"):
        model.generate(TOKENS, attention_mask=PACKED, max_new_tokens=1)


def test_a_loss_of_its_own_refuses_branches():
    def smoothed(self, input_ids=None, attention_mask=None, labels=None, **kwargs):
        output = own_loss(self, input_ids, attention_mask, labels, **kwargs)
        return output if labels is None else type(output)(2 * output.loss, output.logits)

    with pytest.raises(ValueError, match="loss of its own"):
        subclass(smoothed)[1](TOKENS[:1], branch_ids=BRANCHES, labels=TOKENS[:1])


class Shift(nn.Module):
    def __init__(self, by=1, gate=1.0):
        super().__init__()
        self.by, self.gate = by, nn.Parameter(torch.tensor(gate, device=DEVICE))

    def forward(self, x):
        return x + self.gate * nn.functional.pad(x, (0, 0, self.by, -self.by))


class Normalised(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


def after_mlp(layer):
    return lambda model: setattr(model.model.layers[1], "mlp", nn.Sequential(model.model.layers[1].mlp, layer()))


MIXERS = {
    "shift": after_mlp(Shift),
    "far": after_mlp(lambda: Shift(12)),
    "ahead": after_mlp(lambda: Shift(-1)),
    "still zero": after_mlp(lambda: Shift(gate=0.0)),
    "in training": after_mlp(lambda: Normalised(32, device=DEVICE)),
    "in the head": lambda model: setattr(model, "lm_head", nn.Sequential(Shift(), model.lm_head)),
    "hook": lambda model: model.model.norm.register_forward_hook(lambda _, args, out: out + out.mean(1, keepdim=True)),
    "forward": lambda model: setattr(model.model.norm, "forward", lambda x: x.cumsum(1)),
}


@pytest.mark.parametrize("when", ["before", "after a call"])
@pytest.mark.parametrize("mixer", MIXERS)
def test_a_layer_that_mixes_tokens_is_refused(mixer, when):
    model = tiny("llama").train()
    if when != "before":
        attnmask.enable(model)(**arguments("ids"))
    MIXERS[mixer](model)
    model = attnmask.enable(model) if when == "before" else model
    assert model(TOKENS, attention_mask=PADDED[:2]).logits.isfinite().all()
    for way in ("ids", "offsets", "4D bool"):
        with pytest.raises(ValueError, match="mix tokens outside attention"):
            model(**arguments(way))
    assert all(x.isfinite().all() for x in model.buffers())


def test_a_layer_that_is_switched_on_or_exchanged_is_tried_anew():
    class Switched(Shift):
        on = False

        def forward(self, x):
            return super().forward(x) if self.on else x

    for layer, change in (
        (Switched(), lambda x: setattr(x[1], "on", True)),
        (Shift(0), lambda x: x.add_module("1", Shift())),
    ):
        model = attnmask.enable(tiny("llama"))
        after_mlp(lambda layer=layer: layer)(model)
        model(**arguments("ids"))
        change(model.model.layers[1].mlp)
        with pytest.raises(ValueError, match="mix tokens outside attention"):
            model(**arguments("ids"))


def test_gradients_for_each_row_under_vmap():
    _, model = tiny_pair("llama")
    weights = {"lm_head.weight": model.lm_head.weight.detach()}

    def loss(weights, tokens, ids):
        inputs = {"attention_mask": ids[None], "labels": tokens[None]}
        return torch.func.functional_call(model, weights, tokens[None], inputs).loss

    found = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, TOKENS, PACKED)["lm_head.weight"]
    assert_same_values(found[1], torch.func.grad(loss)(weights, TOKENS[1], PACKED[1])["lm_head.weight"])


@pytest.mark.slow
def test_export():
    stock, model = tiny_pair("llama", use_cache=False, num_hidden_layers=1)
    inputs = {"input_ids": TOKENS, "attention_mask": PADDED[:2]}
    with pytest.raises(RuntimeError, match="Call it once before"):
        torch.export.export(model.cpu(), (), {name: x.cpu() for name, x in inputs.items()}).module()(
            input_ids=TOKENS.cpu(), attention_mask=PACKED.cpu()
        )
    model.to(DEVICE)(**inputs)
    logits = torch.export.export(model, (), inputs).module()(input_ids=TOKENS, attention_mask=PACKED).logits
    assert_same_values(logits[PACKED != 0], run_apart(stock, TOKENS, PACKED)[0][PACKED != 0])


def test_a_layer_is_not_judged_by_its_name():
    stock = tiny("llama")
    after_mlp(lambda: type("MambaLike", (nn.Linear,), {})(32, 32, device=DEVICE))(stock)
    assert_packs(stock, attnmask.enable(copy.deepcopy(stock)))


@pytest.mark.parametrize(
    ("head", "reason"), [(Shift(), "mix tokens"), (lambda x: x.mean(1), "whole row"), (lambda x: 2 * x, None)]
)
def test_a_plain_module_around_a_backbone(head, reason):
    class Mine(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = tiny("llama", ""), head

        def forward(self, input_ids, attention_mask):
            return self.head(self.backbone(input_ids, attention_mask)[0])

    model = attnmask.enable(Mine())
    if reason is None:
        assert_same_values(model(TOKENS[:1], FLAT)[:, :3], model(TOKENS[:1, :3], None))
    else:
        with pytest.raises(ValueError, match=reason):
            model(TOKENS[:1], FLAT)


def test_a_plain_module_that_shifts_its_labels_has_them_cut():
    class Mine(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model, self.lm_head, self.config = model.model, model.lm_head, {"mine": True}

        def forward(self, input_ids, attention_mask, labels):
            return own_loss(self, input_ids, attention_mask, labels).loss

    stock = tiny("llama")
    loss = attnmask.enable(Mine(copy.deepcopy(stock)))(TOKENS, PACKED, TOKENS)
    assert_same_values(loss, run_apart(stock, TOKENS, PACKED)[1])


def test_the_router_loss_of_a_subclass_that_takes_no_other_arguments():
    class Mine(transformers.MixtralForCausalLM):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, attention_mask)

    stock = Mine(tiny_config("mixtral", output_router_logits=True)).to(DEVICE).eval()
    ids = torch.tensor([[1] * 7 + [5] * 7], device=DEVICE)
    found = attnmask.enable(copy.deepcopy(stock))(TOKENS[:1], ids)
    assert_same_values(found.aux_loss, stock(TOKENS[0].view(2, 7), None).aux_loss)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("LoraConfig", {"trainable_token_indices": [5, 9], "use_dora": True, "init_lora_weights": False}),
        ("IA3Config", {"init_ia3_weights": False}),
    ],
)
def test_other_adapters(method, options):
    peft = pytest.importorskip("peft")
    stock = peft.get_peft_model(tiny("llama"), getattr(peft, method)(task_type="CAUSAL_LM", **options))
    assert_packs(stock, attnmask.enable(copy.deepcopy(stock)))


def test_the_probe_leaves_no_trace():
    _, model = tiny_pair("gpt2")
    names, seen = [set(vars(x)) for x in model.train().modules()], []
    model.lm_head.register_forward_hook(lambda _, args, out: seen.append(out.shape[0]))
    model.transformer.ln_f.register_forward_hook(lambda *call: None)
    model(TOKENS, attention_mask=PADDED[:2])
    assert seen == [2]
    losses = []
    for _ in range(2):
        torch.manual_seed(0)
        with torch.autocast(DEVICE, torch.bfloat16):
            losses.append(model(**arguments("ids")).loss)
        assert all(x is not None for x in torch.autograd.grad(losses[-1], list(model.parameters()), allow_unused=True))
    assert torch.equal(*losses)
    count = len(seen)
    model(**arguments("ids"))
    assert len(seen) == count + 1
    assert [set(vars(x)) for x in model.modules()] == names and all(x.training for x in model.modules())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_the_probe_passes_in_each_precision(kind, dtype):
    model = attnmask.enable(tiny(kind, num_hidden_layers=6, experts_implementation="eager").to(dtype))
    assert model(TOKENS[:1], branch_ids=BRANCHES, labels=TOKENS[:1]).loss.isfinite()


@pytest.mark.parametrize("stops_nan", [False, True])
@pytest.mark.parametrize("way", ["seq_idx", "all of TRL's"])
def test_a_hybrid_whose_kernel_keeps_samples_apart_is_told_where_they_end(way, stops_nan, monkeypatch):
    stock, model = tiny_pair("lfm2", layer_types=["conv", "full_attention"])

    def forward(self, hidden_states, seq_idx=None, **kwargs):
        gate, out_gate, x = self.in_proj(hidden_states).chunk(3, -1)
        ids = torch.zeros(x.shape[:2], device=DEVICE) if seq_idx is None else seq_idx
        total = 0
        for back, weight in enumerate(self.conv.weight[:, 0].flip(1).T):
            kept = (ids.roll(back, 1) == ids) & (torch.arange(x.shape[1], device=DEVICE) >= back)
            shifted = (gate * x).roll(back, 1)
            total = total + weight * (shifted.where(kept[..., None], 0) if stops_nan else shifted * kept[..., None])
        return self.out_proj(out_gate * total)

    monkeypatch.setattr(type(stock.model.layers[0].conv), "forward", forward)
    inputs = arguments("seq_idx") | (arguments("offsets") | arguments("positions") if way != "seq_idx" else {})
    assert_as_apart(stock, model, model(**inputs), TOKENS[:1], FLAT)
    for way in ("ids", "positions", "offsets"):
        with pytest.raises(ValueError, match="mix tokens outside attention"):
            model(**arguments(way))
    with pytest.raises(ValueError, match="divide a sample of seq_idx"):
        model(**inputs, attention_mask=FLAT + (TOKENS[:1] > 10))


@pytest.mark.parametrize("way", ["ids", "positions"])
@pytest.mark.parametrize("enable_first", [False, True])
@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig", "PromptEncoderConfig"])
def test_virtual_tokens_refuse_packed_samples(method, enable_first, way):
    peft = pytest.importorskip("peft")
    base = attnmask.enable(tiny("llama")) if enable_first else tiny("llama")
    options = {"encoder_hidden_size": 8} if method == "PromptEncoderConfig" else {}
    model = peft.get_peft_model(base, getattr(peft, method)(task_type="CAUSAL_LM", num_virtual_tokens=3, **options))
    stock = copy.deepcopy(model.eval())
    attnmask.disable(stock)
    model = model if enable_first else attnmask.enable(model)
    assert_same_values(*(x(TOKENS, attention_mask=PADDED[:2]).logits for x in (model, stock)))
    with pytest.raises(ValueError, match="virtual tokens"):
        model(**arguments(way))


def test_peft_on_a_head_that_is_not_enabled_refuses():
    peft = pytest.importorskip("peft")
    base = tiny("llama")
    attnmask.enable(base.model)
    with pytest.raises(ValueError, match="outermost model"):
        peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))(**arguments("ids"))


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("kind", ["bert", "siglip_text_model"])
def test_a_packed_row_has_no_pooled_output(kind, as_dict):
    builder = transformers.SiglipTextModel if kind != "bert" else transformers.BertModel
    config = tiny_config("siglip").text_config if kind != "bert" else tiny_config(kind)
    stock = builder(config).to(DEVICE).eval()
    ids = torch.cat([FLAT, PADDED[1:2]])
    states, pooled = attnmask.enable(copy.deepcopy(stock))(TOKENS, ids, return_dict=as_dict)[:2]
    assert pooled[0].isnan().all() and states.isfinite().all()
    assert_same_values(pooled[1:], stock(TOKENS[1:], ids[1:]).pooler_output)


def test_answer_spans_are_refused():
    model, spans = attnmask.enable(tiny("bert", "QuestionAnswering")), torch.tensor([1, 2], device=DEVICE)
    with pytest.raises(ValueError, match="one result for a whole row"):
        model(TOKENS, PACKED, start_positions=spans, end_positions=spans)


@pytest.mark.slow
def test_a_sentence_transformer_refuses_packed_rows(tmp_path):
    library, tokenizers = pytest.importorskip("sentence_transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0}, "pad"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad").save_pretrained(tmp_path)
    tiny("bert", "").save_pretrained(tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device=DEVICE).eval()
    expected = model({"input_ids": TOKENS, "attention_mask": PADDED[:2]})["sentence_embedding"]
    found = attnmask.enable(model)({"input_ids": TOKENS, "attention_mask": PADDED[:2]})["sentence_embedding"]
    assert_same_values(found, expected)
    with pytest.raises(ValueError, match="one result for a row"):
        model({"input_ids": TOKENS, "attention_mask": PACKED})


@pytest.mark.slow
@pytest.mark.parametrize("first", [False, True])
def test_other_import_hooks_fire_and_a_missing_method_is_no_error(first, tmp_path):
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers" / "__init__.py").touch()
    source = "PreTrainedConfig = None\nclass PreTrainedModel:\n    def post_init(self): ..."
    (tmp_path / "transformers" / "modeling_utils.py").write_text(source)
    code = f"""import importlib.util, sys
sys.path.insert(0, {str(tmp_path)!r})
class Hook:
    busy = fired = False
    def find_spec(self, name, path, target=None):
        if name == "transformers.modeling_utils" and not self.busy:
            self.busy = True
            spec = importlib.util.find_spec(name)
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (run(module), setattr(Hook, "fired", True))
            return spec
if {first}: sys.meta_path.insert(0, Hook())
import attnmask
if not {first}: sys.meta_path.insert(0, Hook())
from transformers.modeling_utils import PreTrainedModel
assert Hook.fired and hasattr(PreTrainedModel.post_init, "__wrapped__")
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["checkpoint", "by name", "backbone alone", "mixer"])
def test_compiled_before_any_call(case):
    torch.compiler.reset()
    stock = tiny("llama", use_cache=False, num_hidden_layers=1)
    model = tiny("llama", implementation="attnmask", use_cache=False, num_hidden_layers=1)
    model.load_state_dict(stock.state_dict())
    if case == "backbone alone":
        model = copy.deepcopy(stock)
        attnmask.enable(model.model)
    elif case == "checkpoint":
        model.model = checkpoint_wrapper(model.model)
    elif case == "mixer":
        MIXERS["in the head"](model)
    compiled = torch.compile(model, fullgraph=case != "checkpoint", backend="aot_eager")
    if case == "mixer":
        with pytest.raises(RuntimeError, match="mix tokens outside attention"):
            compiled.cpu()(TOKENS.cpu(), attention_mask=PACKED.cpu())
    else:
        assert_same_values(compiled(**arguments("ids")).loss, run_apart(stock, TOKENS, PACKED)[1])
