"""Work follows the allowed pairs. These count the simulated tensor cores' operations."""

import pytest
import torch

import attnmask
from tests.cuda.schedules import use_tilings
from tests.simulator import launches

TOKEN = torch.arange(512)[None]


def multiply_adds():
    return sum(launch["tensor_flops"] for launch in launches()) // 2


@pytest.fixture
def blocks(simulator, backend, monkeypatch):
    """Counts the 64 x 64 blocks of pairs that the forward kernel and the dk and dv kernel visit."""
    use_tilings(monkeypatch, "short_spans")

    def count(*mask, **rules):
        qkv = [torch.randn(1, 1, 512, 64, dtype=torch.float16, requires_grad=name != "q") for name in "qkv"]
        out = attnmask.attention(*qkv, *mask, backend="cuda", **rules)
        forward = multiply_adds()
        torch.autograd.grad(out.sum(), qkv[1:])
        return forward / (2 * 64**3), multiply_adds() / (4 * 64**3)

    return count


def test_documents_visit_only_themselves(blocks):
    ids = TOKEN // 128
    assert blocks() == (64, 64)
    assert blocks(segment_ids=ids) == blocks((ids == ids.T)[None, None]) == (16, 16)
    assert blocks(segment_ids=ids, causal=True) == (12, 12)


def test_padding_costs_nothing(blocks):
    assert blocks(segment_ids=TOKEN < 64, pad_id=0) == (1, 1)


def test_steps_are_skipped_inside_an_interval(blocks):
    assert blocks(key_mask=(TOKEN < 64) | (TOKEN >= 448)) == (16, 16)
    assert blocks(segment_ids=TOKEN // 64 % 2) == (32, 32)
    assert blocks(((TOKEN.T // 64 + TOKEN // 64) % 4 == 0)[None, None]) == (16, 16)


def test_the_streamed_side_starts_at_its_first_token(blocks):
    assert blocks(key_mask=(TOKEN >= 30) & (TOKEN < 94))[0] == 8
