"""The five cases that attnmask was made for, at their true lengths."""

import pytest
import torch

import attnmask
from attnmask import RelativeBias
from tests.core.compare import check


def pi0_rules():
    token = torch.arange(611)
    present = ((token < torch.tensor([[520], [533]])) | (token >= 560)) & ~(
        (token // 256 == 1) & torch.tensor([[False], [True]])
    )
    return {
        "segment_ids": present,
        "pad_id": 0,
        "block_starts": ((token == 560) | (token == 561)).float().expand(2, -1),
    }


def test_pi0(backend):
    heads = 1 if backend.interpreted else 8
    for dtype in backend.dtypes[: 1 if backend.interpreted else None]:
        check(backend, *backend.qkv(2, heads, 1, 611, 611, 256, dtype=dtype), **pi0_rules())


def test_pi0_denoising(backend):
    check(backend, *backend.qkv(2, 2, 1, 51, 611, 256), **pi0_rules(), wanted=())


def test_packing_equals_the_samples_apart(backend):
    ids = torch.tensor([[1, 1, 1, 0, 0, 2, 2, 2, 2, 2, 3, 3, 3, 3]])
    q, k, v = backend.qkv(1, 2, 2, 14, 14, 64)
    packed = check(backend, q, k, v, segment_ids=ids, pad_id=0, causal=True)["out"]
    for sample in (slice(0, 3), slice(5, 10), slice(10, 14)):
        apart = backend.attention(*(x[:, :, sample] for x in (q, k, v)), causal=True)
        torch.testing.assert_close(packed[:, :, sample], apart)


@pytest.mark.cuda_refuses("no bias")
def test_windows(backend):
    batch, heads = (8, 1) if backend.interpreted else (16, 4)
    relative = RelativeBias.window(torch.randn(heads, 31 * 31), (16, 16))
    check(backend, *backend.qkv(batch, heads, heads, 256, 256, 16, dtype=backend.widest), relative=relative)


@pytest.mark.cuda_refuses("no bias")
def test_shifted_windows(backend):
    ids = (torch.arange(49) % 7 >= torch.tensor([[7], [4]])).long() + 2 * (torch.arange(49) >= 28)
    relative = RelativeBias.swin(torch.randn(13 * 13, 2), (7, 7))
    check(backend, *backend.qkv(8, 2, 2, 49, 49, 32), relative=relative, segment_ids=ids, repeat_batch=True)


def test_cache(backend):
    q, k, v = backend.qkv(1, 2, 2, 8, 230, 96)
    check(backend, q, k, v, key_mask=torch.arange(230)[None] > 3, causal=True)
    with pytest.raises(ValueError, match=r"covers 8 keys but there are 230.*cached tokens"):
        attnmask.attention(q, k, v, key_mask=torch.ones(1, 8, dtype=torch.bool, device=q.device), causal=True)


@pytest.mark.cuda_refuses("no bias")
def test_cross(backend):
    heads, dtype = (1, torch.float16) if backend.interpreted else (8, torch.bfloat16)
    additive = torch.where(torch.arange(700) < torch.tensor([[700], [333]]), 0.0, -10000.0).to(dtype)[:, None]
    check(backend, *backend.qkv(2, heads, heads, 350, 700, 64, dtype=dtype), bias=additive[:, None])
