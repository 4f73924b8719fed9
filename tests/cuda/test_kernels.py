"""The kernels against the reference, through the public interface: emulated, and on a Hopper GPU if there is one."""

import random

import pytest
import torch

import attnmask
from attnmask.cuda_backend import heuristics
from attnmask.cuda_backend.heuristics import FEW, LONG, SHORT
from tests.cases import random_pairs, random_rules
from tests.cuda.checks import check, inputs, use_card, use_tilings

WIDTHS = [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)]
every_tiling = pytest.mark.parametrize("suits", [FEW, SHORT, LONG], ids=["few", "short", "long"])


def documents(*lengths):
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None]


@every_tiling
@pytest.mark.parametrize("width", WIDTHS, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_compiled_kernel(device, monkeypatch, suits, width, dtype):
    use_tilings(monkeypatch, suits)
    rules = {"segment_ids": documents(570, 30, 9, 100), "pad_id": 1, "causal": True}
    check(device, inputs(1, 2, 1, 709, 709, *width, dtype), rules)


@pytest.mark.parametrize("seed", range(150))
def test_random_calls(device, monkeypatch, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    use_tilings(monkeypatch, rng.choice([FEW, SHORT, LONG]), splits=rng.choice([1, 1, 1, 2, 5]))
    monkeypatch.setattr(heuristics, "SHORT_SPAN", rng.choice([0, 10, 70, 512]))
    lengths = [1, 5, 31, 63, 64, 65, 127, 129, 160, 193, 321, 400]
    batch, kv_heads, group, kv_len = (
        rng.choice([1, 2]),
        rng.choice([1, 2]),
        rng.choice([1, 1, 2, 3]),
        rng.choice(lengths),
    )
    q_len = rng.choice([kv_len, rng.choice(lengths)])
    width = rng.choice([*WIDTHS, (8, 8), (40, 64), (72, 72), (96, 16), (24, 136)])
    qkv = inputs(batch, kv_heads * group, kv_heads, q_len, kv_len, *width, rng.choice([torch.bfloat16, torch.float16]))
    options = {"softcap": rng.choice([None, None, 1.5]), "scale": rng.choice([None, None, None, 0.05, -0.1, 0.0])}
    sinks = 3 * torch.randn(kv_heads * group) if rng.random() < 0.3 else None
    if rng.random() < 0.25:
        pairs = random_pairs(rng, batch, kv_heads if group == 1 else 1, q_len, kv_len)
        check(device, qkv, pairs=pairs.expand(-1, -1, q_len, -1), sinks=sinks, **options)
    else:
        check(device, qkv, random_rules(rng, batch, q_len, kv_len), sinks=sinks, **options)
