"""Real trainers take the same steps on packed rows as on their samples padded."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy, pad

import attnmask
from tests.integrations.transformers_cases import attnmask_runs, tiny, transformers

pytest.importorskip("accelerate")

SAMPLES = [list(range(5, 29)), *([30 + i, 50 - i, 7 + 2 * i] for i in range(8))]
JOINED, IDS = [x for sample in SAMPLES[1:] for x in sample], [1 + i // 3 for i in range(24)]
PADDED_ROWS = [
    {
        "input_ids": x + [1] * (24 - len(x)),
        "attention_mask": [1] * len(x) + [0] * (24 - len(x)),
        "labels": [-100] + x[1:] + [-100] * (24 - len(x)),
    }
    for x in SAMPLES
]
PACKED_ROWS = {
    "ids": [PADDED_ROWS[0], {"input_ids": JOINED, "attention_mask": IDS, "labels": JOINED}],
    "positions": [
        {"input_ids": SAMPLES[0], "position_ids": list(range(24)), "labels": PADDED_ROWS[0]["labels"]},
        {"input_ids": JOINED, "position_ids": [0, 1, 2] * 8, "labels": JOINED},
    ],
}
ARGUMENTS = {
    "max_steps": 2,
    "learning_rate": 0.1,
    "optim": "sgd",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "dataloader_pin_memory": False,
    "disable_tqdm": True,
    "per_device_train_batch_size": 9,
    "per_device_eval_batch_size": 9,
    "include_num_input_tokens_seen": "non_padding",
}


def summed_loss(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits.mT, pad(labels, (-1, 1), value=-100), reduction="sum") / num_items_in_batch


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**{name: x for name, x in inputs.items() if name != "labels"})
        loss = summed_loss(outputs, inputs["labels"], num_items_in_batch)
        return (loss, outputs) if return_outputs else loss


def models(lora, kind="llama", **options):
    stock = tiny(kind, **options)
    if lora:
        peft = pytest.importorskip("peft")
        stock = peft.get_peft_model(stock, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    return stock, copy.deepcopy(stock)


def trainer(model, rows, folder, way="plain", collator=None, **options):
    options |= {"label_smoothing_factor": 0.1} if way == "smoothing" else {}
    arguments = transformers.TrainingArguments(folder, **ARGUMENTS | options)
    loss = {"compute_loss_func": summed_loss} if way == "function" else {}
    return (OwnLoss if way == "subclass" else transformers.Trainer)(model, arguments, collator, rows, rows, **loss)


def assert_trains_alike(found, expected):
    with attnmask_runs():
        found.train()
    expected.train()
    losses = [[x["loss"] for x in each.state.log_history if "loss" in x] for each in (found, expected)]
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict())
    assert found.evaluate()["eval_loss"] == pytest.approx(expected.evaluate()["eval_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("way", "rows", "accumulates", "lora"),
    [
        ("plain", "ids", False, False),
        ("plain", "ids", True, False),
        ("plain", "positions", True, True),
        ("smoothing", "ids", False, True),
        ("smoothing", "positions", True, False),
        ("function", "ids", True, True),
        ("subclass", "ids", True, False),
    ],
)
def test_trainer(way, rows, accumulates, lora, tmp_path):
    stock, model = models(lora)
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2} if accumulates else {}
    found = trainer(attnmask.enable(model), PACKED_ROWS[rows], tmp_path, way, gradient_checkpointing=True, **options)
    assert_trains_alike(found, trainer(stock, PADDED_ROWS, tmp_path, way))
    assert found.state.num_input_tokens_seen == 2 * 48


def test_transformers_own_collator(tmp_path):
    stock, model = models(False)
    rows, collator = [{"input_ids": x} for x in SAMPLES], transformers.DataCollatorWithFlattening()
    found = trainer(attnmask.enable(model), rows, tmp_path, collator=collator)
    assert_trains_alike(found, trainer(stock, PADDED_ROWS, tmp_path))


def test_a_stock_model_gets_its_batch_as_it_is(tmp_path):
    stock, model = models(False)
    attnmask.enable(model)
    batch = transformers.default_data_collator(PACKED_ROWS["ids"])
    assert trainer(stock, [], tmp_path).get_batch_samples(iter([batch]), 1, "cpu")[0][0] is batch


BRANCHED = [{"input_ids": [7, 8, 9, *JOINED], "branch_ids": [0] * 3 + IDS, "labels": [-100] * 3 + JOINED}]


def test_branches(tmp_path):
    stock, model = models(False)
    rows = [{"input_ids": [7, 8, 9, *x], "labels": [-100] * 3 + x} for x in SAMPLES[1:]]
    assert_trains_alike(trainer(attnmask.enable(model), BRANCHED, tmp_path), trainer(stock, rows, tmp_path))


@pytest.mark.parametrize("way", ["smoothing", "function", "subclass"])
def test_a_loss_outside_the_model_refuses_branches(way, tmp_path):
    for step in ("train", "evaluate"):
        with pytest.raises(ValueError, match="computes its loss outside the model"):
            getattr(trainer(attnmask.enable(tiny("llama")), BRANCHED, tmp_path, way), step)()


def sft_trainer(model, rows, folder, collator=transformers.default_data_collator, **options):
    trl, datasets, tokenizers = (pytest.importorskip(name) for name in ("trl", "datasets", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"x": 0, "pad": 1, "end": 2}, "x"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    options |= {"bf16": False, "max_length": None, "dataset_kwargs": {"skip_prepare_dataset": True}}
    arguments = trl.SFTConfig(folder, **ARGUMENTS | options, remove_unused_columns=False)
    rows = datasets.Dataset.from_list(rows)
    return trl.SFTTrainer(model, arguments, collator, rows, rows, processing_class=tokenizer)


@pytest.mark.parametrize(
    ("enable_first", "lora", "kind"),
    [(True, False, "llama"), (False, False, "llama"), (True, True, "llama"), (False, True, "llama")]
    + [(first, False, "mixtral") for first in (False, True)],
)
def test_sft_trainer(enable_first, lora, kind, tmp_path):
    stock, model = models(lora, kind, **({"output_router_logits": True} if kind == "mixtral" else {}))
    found = sft_trainer(attnmask.enable(model) if enable_first else model, PACKED_ROWS["ids"], tmp_path)
    if not enable_first:
        attnmask.enable(model)
    assert_trains_alike(found, sft_trainer(stock, PADDED_ROWS, tmp_path))
    assert found.state.log_history[0]["num_tokens"] == 48


def test_sft_trainer_with_no_padding(tmp_path):
    stock, model = models(False)
    rows = [{"input_ids": x} for x in SAMPLES]
    found = sft_trainer(attnmask.enable(model), rows, tmp_path, None, padding_free=True, pad_to_multiple_of=10)
    assert_trains_alike(found, sft_trainer(stock, PADDED_ROWS, tmp_path))


def test_sft_trainer_refuses_branches(tmp_path):
    with pytest.raises(ValueError, match="computes its loss outside the model"):
        sft_trainer(attnmask.enable(tiny("llama")), BRANCHED, tmp_path).train()
