"""Random inputs hide drift that real ones show: a pretrained model's scores are peaked, and its values off-centre."""

from pydoc_data.topics import topics

import pytest
import torch

from attnmask import reference
from tests.core.compare import check

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def layers():
    """q, k and v of three heads in GPT-2's first, a middle and its last layer."""
    transformers = pytest.importorskip("transformers")
    name, found = "openai-community/gpt2", []
    model = transformers.AutoModel.from_pretrained(name)
    for block in model.h[0], model.h[4], model.h[-1]:
        block.attn.c_attn.register_forward_hook(lambda module, inputs, output: found.append(output))
    with torch.no_grad():
        model(
            transformers.AutoTokenizer.from_pretrained(name)(topics["naming"], return_tensors="pt").input_ids[:, :300]
        )
    return [qkv.view(1, 300, 3, 12, 64).permute(2, 0, 3, 1, 4)[:, :, -3:] for qkv in found]


def test_no_worse_than_plain_pytorch_in_signed_mean_too(backend, layers):
    for dtype in set(backend.dtypes) - {torch.float32}:
        for qkv in layers:
            q, k, v = qkv.to(backend.device, dtype)
            check(backend, q, k, v, causal=True, loss_on=["out"])
            ours = check(backend, q, k, v, causal=True, key_mask=torch.ones(1, 300, dtype=torch.bool))["out"]
            pairs = reference.allowed(300, 300, q.device, causal=True)
            truth, plain = (reference.attention(q, k, v, pairs, dtype=x)[0] for x in (torch.float64, dtype))
            # Shrinking or growing all values leaves the plain mean alone, so sign each error by its value.
            drift, *baselines = (((x - truth) * truth.sign()).mean().abs() for x in (ours, plain, truth.to(dtype)))
            chance = 3 * (plain - truth).std() / truth.numel() ** 0.5
            # Rows that look at the same token round alike, so even the correctly rounded truth drifts.
            assert drift <= max(baselines) + chance
