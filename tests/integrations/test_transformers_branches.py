"""A prompt shared through `branch_ids` gives the log-probabilities, loss and gradients of the unshared batch."""

import pytest
import torch

import attnmask
from tests.integrations.stock import DEVICE, assert_same
from tests.integrations.transformers_cases import (
    assert_same_values,
    attnmask_runs,
    results,
    tiny_pair,
    tokens_like,
    with_images,
)

from attnmask.integrations.transformers import token_log_probs  # isort: skip

IDS = torch.tensor([[1] * 11 + [2] * 6 + [0], [0] * 2 + [1] * 16], device=DEVICE)
BRANCHES = torch.tensor(
    [[0, 0, 0, 0, 0, 1, 1, 1, 2, 3, 3, 0, 0, 1, 1, 2, 2, 0], [0] * 8 + [9] * 5 + [4] * 5], device=DEVICE
)


def run_unshared(stock, tokens, ids, branches):
    """Each token's logits, and each branch token's log-probability, from a run of its prompt and branch alone."""
    logits, log_probs = {}, {}
    for row in range(len(ids)):
        for sample, branch in set(zip(ids[row].tolist(), branches[row].tolist(), strict=True)):
            if sample and branch:
                at = (
                    ((ids[row] == sample) & ((branches[row] == 0) | (branches[row] == branch))).nonzero()[:, 0].tolist()
                )
                alone = stock(tokens[row, at][None]).logits[0]
                for index, token in enumerate(at):
                    logits[row, token] = alone[index]
                    if branches[row, token]:
                        log_probs[row, token] = alone[index - 1].log_softmax(0)[tokens[row, token]]
    return (torch.stack([values[key] for key in sorted(values)]) for values in (logits, log_probs))


def check(stock, model, ids, branches, dense=False, **inputs):
    tokens = tokens_like(ids)
    with attnmask_runs(dense):
        output = model(tokens, branch_ids=branches, labels=tokens.masked_fill(branches == 0, -100), **inputs)
    logits, log_probs = run_unshared(stock, tokens, ids, branches)
    assert_same_values(token_log_probs(output.logits, tokens, ids, branches)[branches != 0], log_probs)
    assert_same(results(model, output.logits[ids != 0], output.loss), results(stock, logits, -log_probs.mean()))


@pytest.mark.parametrize(
    ("kind", "options", "dense"),
    [
        ("gpt2", {}, False),
        ("llama", {}, False),
        ("llama4_text", {"no_rope_layers": [1, 0]}, False),
        ("mistral", {"sliding_window": 18}, False),
        ("mistral", {"sliding_window": 4}, True),
        ("gpt_oss", {}, True),
    ],
)
def test_packed_groups(kind, options, dense):
    check(*tiny_pair(kind, **options), IDS, BRANCHES, dense, attention_mask=IDS)


def test_one_group_needs_no_mask():
    check(*tiny_pair("gpt2"), IDS[1:, 2:], BRANCHES[1:, 2:])


def test_groups_told_by_their_positions():
    ids, branches = IDS[:1, :-1], BRANCHES[:1, :-1]
    check(*tiny_pair("gpt2"), ids, branches, position_ids=attnmask.position_ids(ids, branch_ids=branches))


def test_branches_in_any_order_after_their_prompt():
    branches = torch.tensor([[0, 0, 0, 1, 2, 1, 2, 2, 1]], device=DEVICE)
    check(*tiny_pair("gpt2"), torch.ones_like(branches), branches)


def test_an_image_in_the_prompt():
    branches = BRANCHES[1:, 2:]
    stock, model, inputs = with_images("gemma3", branches, [(0, 1)])
    logits = model(**inputs, branch_ids=branches).logits
    for branch in (9, 4):
        at = (branches[0] == 0) | (branches[0] == branch)
        alone = {name: x if name == "pixel_values" else x[:, at] for name, x in inputs.items()}
        assert_same_values(logits[:, at], stock(**alone).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_numbers_its_tokens_itself_needs_position_ids(dtype):
    """With weights this small, wrong positions change less than a 16-bit model may round."""
    model = tiny_pair("llama", initializer_range=0.02)[1].to(dtype)
    tokens, branches = tokens_like(IDS[1:]), BRANCHES[1:]
    expected = model(tokens, branch_ids=branches).logits

    def number(module, args, kwargs):
        index = torch.arange(kwargs["input_ids"].shape[1], device=DEVICE)[None]
        return args, kwargs | ({"position_ids": index} if kwargs["position_ids"] is None else {})

    model.model.register_forward_pre_hook(number, with_kwargs=True)
    with pytest.raises(ValueError, match="numbers tokens by their index"):
        model(tokens, branch_ids=branches)
    found = model(tokens, branch_ids=branches, position_ids=attnmask.position_ids(branch_ids=branches)).logits
    assert torch.equal(found, expected)


def test_prompt_labels_count_once_and_the_router_loss_is_added():
    _, model = tiny_pair("mixtral", sliding_window=None, output_router_logits=True)
    tokens = tokens_like(IDS)
    output = model(tokens, attention_mask=IDS, branch_ids=BRANCHES, labels=tokens)
    log_probs = token_log_probs(output.logits, tokens, IDS, BRANCHES)
    assert (log_probs != 0).sum() == (IDS != 0).sum() - 3
    assert output[0] is output.loss
    expected = -log_probs[log_probs != 0].mean() + model.config.router_aux_loss_coef * output.aux_loss
    torch.testing.assert_close(output.loss, expected)


def test_a_tuple_is_returned_on_request():
    _, model = tiny_pair("llama")
    tokens = tokens_like(IDS)
    inputs = {"attention_mask": IDS, "branch_ids": BRANCHES, "labels": tokens}
    loss, logits, *_ = model(tokens, **inputs, return_dict=False)
    output = model(tokens, **inputs)
    assert torch.equal(loss, output.loss) and torch.equal(logits, output.logits)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"branch_ids": BRANCHES[:, :9]}, ValueError, r"branch_ids covers \[2, 9\]"),
        ({"branch_ids": BRANCHES[0]}, ValueError, r"branch_ids covers \[18\]"),
        ({"branch_ids": BRANCHES.float()}, TypeError, "must be integer"),
        ({"shift_labels": BRANCHES}, ValueError, "Pass labels"),
        ({"labels": BRANCHES, "logits_to_keep": 3}, ValueError, "logits covers"),
        ({"attention_mask": IDS.bool()[:, None, None]}, ValueError, "used as given"),
        ({"attention_mask": IDS[:, :9]}, ValueError, "attention_mask covers 9"),
        ({"is_causal": False}, ValueError, "needs a causal"),
    ],
)
def test_bad_arguments(inputs, error, message):
    with pytest.raises(error, match=message):
        tiny_pair("llama")[1](tokens_like(IDS), **{"branch_ids": BRANCHES, **inputs})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_compiles_whole(kind):
    torch.compiler.reset()
    _, model = tiny_pair(kind, use_cache=False)
    tokens = tokens_like(IDS)
    found, expected = (
        each(tokens, attention_mask=IDS, branch_ids=BRANCHES, labels=tokens)
        for each in (torch.compile(model, fullgraph=True, backend="aot_eager"), model)
    )
    assert_same(results(model, found.logits, found.loss), results(model, expected.logits, expected.loss))
