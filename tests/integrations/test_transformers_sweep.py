"""Every model type of the installed transformers gives stock's results on its samples apart, or refuses.

`ATTNMASK_SWEEP=all` runs them all. Otherwise a sample runs, which `ATTNMASK_SWEEP=<seed>` picks.
"""

import contextlib
import copy
import inspect
import itertools
import os
import random
import re

import pytest
import torch
from torch.nn.functional import cross_entropy

import attnmask
from tests.integrations.stock import DEVICE, assert_same
from tests.integrations.transformers_cases import (
    FLAT,
    PADDED,
    VOCAB,
    WAYS,
    assert_same_values,
    results,
    tiny,
    tiny_config,
    tokens_like,
    transformers,
)

pytestmark = pytest.mark.slow

SWEEP = os.environ.get("ATTNMASK_SWEEP", "0")
REFUSAL = "attnmask|cannot take packed samples|cannot be packed|keys but there are|branch_ids|must be one run"
IMAGE = VOCAB - 1
# Refusing is never wrong, so these must also be served.
SERVED = {"bert", "gemma3", "gpt2", "hunyuan_vl", "llama", "llava", "mixtral", "paligemma", "qwen2_5_vl", "roberta"}


def model_types(count, **mappings):
    auto = transformers.models.auto.modeling_auto
    cases = [(head, kind) for head, name in mappings.items() for kind in getattr(auto, f"MODEL_{name}MAPPING_NAMES")]
    chosen = cases if SWEEP == "all" else random.Random(SWEEP).sample(cases, count)
    return [case for case in cases if case in chosen or case[1] in SERVED]


def build(head, kind, **options):
    head = head.removeprefix("Bare")
    try:
        with torch.device("meta"):
            auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
            assert auto.from_config(tiny_config(kind, **options)).num_parameters() < 2e7
        model = tiny(kind, head, **options)
    except Exception:
        pytest.skip("the stock model cannot be built at these sizes")
    with torch.no_grad():  # gates and projections that start at zero would hide what passes through them
        for parameter in model.parameters():
            if parameter.is_floating_point() and not parameter.any():
                parameter.normal_(std=0.1)
    return model


class Tally:
    def __init__(self, record):
        self.served, self.record = [], record

    @contextlib.contextmanager
    def right_or_refused(self, name):
        try:
            yield
            self.served.append(name)
            self.record("served", name)
        except (ValueError, TypeError, AttributeError) as refusal:
            assert re.search(REFUSAL, str(refusal)), name
            self.record("refused", f"{name}: {refusal}")
        except AssertionError as error:
            raise AssertionError(f"wrong for {name}") from error


def per_token(output):
    return output.logits if "logits" in output else output.last_hidden_state


def score(model, out, loss):
    """Gradients that depend on every output, and on the loss."""
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    out = out.where(out.abs() < 1e9, 0)  # the logits of tokens that the model rules out
    return results(model, out, (out * weights).mean() + loss) | {"loss": torch.as_tensor(loss).detach()}


def apart(stock, samples, shifts):
    """The samples' own losses are joined by their counts of labels."""
    takes_labels = shifts is not None
    outputs = [stock(**x, **({"labels": x["input_ids"]} if takes_labels else {})) for x in samples]
    counts = [x["input_ids"].shape[1] - shifts for x in samples] if takes_labels else []
    loss = sum(x.loss * count / sum(counts) for x, count in zip(outputs, counts, strict=False) if count)
    return score(stock, torch.cat([per_token(x)[0] for x in outputs]), loss + 0.0)


def label_shift(stock, inputs):
    """1 or 0 by the model's own loss, and None if it is no plain cross-entropy."""
    with contextlib.suppress(Exception), torch.no_grad():
        tokens, output = inputs["input_ids"][0], stock(**inputs, labels=inputs["input_ids"])
        for shift in (0, 1):
            if torch.isclose(output.loss, cross_entropy(output.logits[0, : len(tokens) - shift], tokens[shift:])):
                return shift
    return None


def assert_packs(model, inputs, live, shifts, expected):
    labels = inputs["input_ids"] if shifts else inputs["input_ids"].masked_fill(~live, -100)
    output = model(**{**inputs, "labels": labels} if shifts is not None else inputs)
    assert_same(score(model, per_token(output)[live], 0.0 if shifts is None else output.loss), expected)


def alone(tokens):
    return {"input_ids": tokens[None], "attention_mask": torch.ones_like(tokens[None])}


@pytest.mark.parametrize(
    ("head", "kind"),
    model_types(
        70,
        CausalLM="FOR_CAUSAL_LM_",
        MaskedLM="FOR_MASKED_LM_",
        ImageTextToText="FOR_IMAGE_TEXT_TO_TEXT_",
        Bare="",
    ),
)
def test_no_model_is_silently_wrong_on_text(head, kind, record_property):
    auto = transformers.models.auto.modeling_auto
    heads = {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    if head == "Bare" and kind in heads | {*auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES}:
        pytest.skip("it is swept under its head")
    stock, tokens, live = build(head, kind), tokens_like(PADDED), PADDED.bool()
    try:
        with torch.no_grad():
            padded = per_token(stock(input_ids=tokens, attention_mask=PADDED))[live]
            assert padded.isfinite().all() and per_token(stock(**alone(tokens[0, :3]))).shape[:2] == (1, 3)
    except Exception:
        pytest.skip("the stock model does not run at these sizes, or on text alone")
    tally = Tally(record_property)
    with tally.right_or_refused("padded"), torch.no_grad():
        model = attnmask.enable(copy.deepcopy(stock))
        assert_same_values(per_token(model(input_ids=tokens, attention_mask=PADDED))[live], padded)
    if not tally.served:
        return
    shifts, expected = label_shift(stock, alone(tokens[0])), {}
    is_causal = torch.allclose(per_token(stock(**alone(tokens[0, :5])))[0], padded[:5], atol=1e-4)
    for way in ("ids", "positions", "positions and padding", "offsets", "seq_idx", "4D additive"):
        ids, describe = WAYS[way]
        row = tokens[: len(ids)]
        inputs = {**describe(row, ids), "input_ids": row}
        inputs.pop("labels", None)
        if way.startswith("4D") and not is_causal:
            continue
        with tally.right_or_refused(way):
            with torch.no_grad():
                model(**inputs)  # a refusal spares the reference
            key = ids is FLAT, "position_ids" in inputs
            if key not in expected:
                runs = [(i, x) for i, line in enumerate(ids.tolist()) for x, _ in itertools.groupby(line) if x]
                samples = [alone(row[i, ids[i] == x]) for i, x in runs]
                for x in samples if key[1] else ():
                    x["position_ids"] = x["attention_mask"].cumsum(1) - 1
                expected[key] = apart(stock, samples, shifts)
            assert_packs(model, inputs, ids != 0, shifts, expected[key])
    with tally.right_or_refused("branches"), torch.no_grad():
        branches = torch.tensor([[0] * 5 + [1] * 5 + [2] * 4], device=DEVICE)
        found = per_token(model(input_ids=tokens[:1], branch_ids=branches))[branches != 1]
        assert_same_values(found, per_token(stock(**alone(tokens[0, branches[0] != 1])))[0])
    assert kind not in SERVED or "positions" in tally.served


def image_samples(stock):
    """Two samples with an image each, in the first layout of images and count of their tokens that the model takes."""
    names = inspect.signature(stock.forward).parameters
    grid, sizes = torch.tensor([[1, 2, 2]], device=DEVICE), torch.tensor([[8, 8]], device=DEVICE)
    shapes = [(4, 48), (4, 96), (4, 3, 4, 4)] if "image_grid_thw" in names else []
    shapes += [(1, 3, 8, 8), (1, 1, 3, 8, 8), (1, 2, 3, 8, 8)]
    for shape, count, sized in itertools.product(shapes, (4, 1, 5, 6, 8, 10), {False, "image_sizes" in names}):
        samples = []
        for before, after in ((2, 3), (1, 2)):
            tokens = tokens_like(torch.ones(1, before + count + after, device=DEVICE))
            tokens[0, before : before + count] = IMAGE
            kinds = (tokens == IMAGE).long()
            if stock.config.model_type == "paligemma":
                kinds = (torch.arange(tokens.shape[1], device=DEVICE) > before + count).long()[None]
            extra = {"image_grid_thw": grid, "image_sizes": sizes, "token_type_ids": kinds, "mm_token_type_ids": kinds}
            extra = {name: x for name, x in extra.items() if name in names and (sized or name != "image_sizes")}
            samples.append({**alone(tokens[0]), "pixel_values": torch.randn(shape, device=DEVICE), **extra})
        with contextlib.suppress(Exception), torch.no_grad():
            other = stock(**samples[0] | {"pixel_values": samples[1]["pixel_values"]}).logits
            if other.shape[:2] == samples[0]["input_ids"].shape and (other != stock(**samples[0]).logits).any():
                return samples
    pytest.skip("the stock model takes none of these images")


def own_positions(stock, sample):
    """The positions that the stock model gives its text model, if it gives any."""
    seen = []
    text = [x for x in stock.modules() if getattr(x, "config", None) is stock.config.get_text_config()]
    with text[0].register_forward_pre_hook(lambda _, args, kw: seen.append(kw.get("position_ids")), with_kwargs=True):
        stock(**sample)
    return seen[0] if seen and seen[0] is not None else sample["attention_mask"].cumsum(1) - 1


@pytest.mark.parametrize(("head", "kind"), model_types(25, ImageTextToText="FOR_IMAGE_TEXT_TO_TEXT_"))
def test_no_model_is_silently_wrong_with_images(head, kind, record_property):
    options = {}
    with contextlib.suppress(Exception):
        config = tiny_config(kind)
        options = {name: IMAGE for name in ("image_token_id", "image_token_index") if name in vars(config)}
        small = {"vision_feature_layer": -1, "mm_tokens_per_image": 4, "scale_factor": 1, "spatial_merge_size": 1}
        small["image_grid_pinpoints"] = [[8, 8]]
        options |= {name: x for name, x in small.items() if name in vars(config)}
        small = {"spatial_merge_size": 1, "out_hidden_size": 32, "deepstack_visual_indexes": [0], "window_size": 8}
        options["vision_config"] = {name: x for name, x in small.items() if name in vars(config.vision_config)}
    stock = build(head, kind, **options)
    samples, tally = image_samples(stock), Tally(record_property)
    with tally.right_or_refused("alone"), torch.no_grad():
        model = attnmask.enable(copy.deepcopy(stock))
        assert_same_values(model(**samples[0]).logits, stock(**samples[0]).logits)
    if not tally.served:
        return
    by_token = [name for name in samples[0] if name.endswith(("_ids", "mask"))]
    row = {name: torch.cat([x[name] for x in samples], int(name in by_token)) for name in samples[0]}
    ids = torch.cat([x["attention_mask"] * (1 + i) for i, x in enumerate(samples)], 1)
    positions = torch.cat([own_positions(stock, x) for x in samples], -1)
    offsets = torch.tensor([0, (ids == 1).sum(), ids.shape[1]], device=DEVICE).int()
    ways = {
        "ids": {"attention_mask": ids},
        "positions": {"attention_mask": None, "position_ids": positions},
        "positions and ones": {"position_ids": positions},
        "offsets": {
            "attention_mask": None,
            "position_ids": positions,
            **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], offsets),
        },
    }
    if positions.dim() == 3:
        text = attnmask.position_ids(ids)
        ways["one axis"] = {"attention_mask": None, "position_ids": text}
        with contextlib.suppress(ValueError), torch.no_grad():  # not all stock models take a text axis
            four = {"attention_mask": None, "position_ids": torch.cat([text[None], positions[-3:]])}
            stock(**row | four)
            ways["four axes"] = four
    shifts = label_shift(stock, samples[0])
    expected = apart(stock, samples, shifts)
    for way, arguments in ways.items():
        with tally.right_or_refused(way):
            assert_packs(model, row | arguments, ids != 0, shifts, expected)
    assert kind not in SERVED or "positions" in tally.served
