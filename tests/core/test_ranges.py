"""The kernels' short cuts hold for ordinary magnitudes. These calls lie on both sides of where each one ends."""

import pytest
import torch

from tests.core.compare import check


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def dtype(request, backend):
    if request.param not in backend.dtypes:
        pytest.skip("the interpreter multiplies bf16 wrongly")
    return request.param


def with_logits_near(logits, q, k):
    """Adds `logits`, one for each query, to all of its scores at scale 1/4."""
    q, k = q.clone(), k.clone()
    q[..., 0], k[..., 0] = logits.to(q), 4
    return q, k


@pytest.mark.parametrize("logit", [-300, -170, -90, -52, -20, 20, 50, 80, 90, 170, 300])
def test_logits_around_the_range_of_an_unshifted_exp(backend, dtype, logit):
    q, k, v = backend.qkv(1, 1, 1, 130, 130, 16, dtype=dtype)
    every_third = torch.arange(130) % 3 == 0
    check(backend, *with_logits_near(logit * every_third, q, k), v, causal=True)


@pytest.mark.parametrize("logit", [-50, -20, 0, 20, 80])
@pytest.mark.parametrize("size", [2.0**-80, 2.0**80], ids=["tiny", "huge"])
def test_values_far_from_one(backend, logit, size):
    if torch.bfloat16 not in backend.dtypes:
        pytest.skip("the interpreter multiplies bf16 wrongly")
    q, k, v = backend.qkv(1, 1, 1, 130, 130, 16, dtype=torch.bfloat16)
    q, k = with_logits_near(torch.tensor(logit), q, k)
    scaled, plain = (backend.attention(q, k, x, causal=True).double() for x in (v * size, v))
    torch.testing.assert_close(scaled / size, plain, rtol=2**-7, atol=2**-7)


def test_the_largest_logit_arrives_last(backend, dtype):
    q, k, v = backend.qkv(1, 1, 1, 70, 400, 16, dtype=dtype)
    q[..., 0], k[..., 0] = 4, torch.linspace(-150, 150, 400).to(k)
    check(backend, q, k, v)


@pytest.mark.cuda_refuses("fp16 and bf16")
@pytest.mark.parametrize("dim", [32, 136])
@pytest.mark.parametrize("sizes", [(1e-15, 1e15, 1e-20), (1e12, 1e-12, 1e20)], ids=str)
def test_fp32_keeps_its_range_in_16_bit_products(backend, dim, sizes):
    qkv = backend.qkv(1, 2, 1, 70, 90, dim, dtype=torch.float32)
    check(backend, *(x * size for x, size in zip(qkv, sizes, strict=True)), causal=True, loss_on=["out"])


@pytest.mark.cuda_refuses("fp16 and bf16")
@pytest.mark.parametrize("dim", [32, 136])
def test_one_large_fp32_token_costs_the_others_no_accuracy(backend, dim):
    q, k, v = backend.qkv(1, 1, 1, 80, 80, dim, dtype=torch.float32)
    ids = (torch.arange(80) < 79)[None]
    spoiled = [torch.cat([x[:, :, :79], x[:, :, 79:] * 1e12], 2) for x in (q, k, v)]
    found, want = (backend.attention(*qkv, segment_ids=ids)[:, :, :79] for qkv in (spoiled, (q, k, v)))
    torch.testing.assert_close(found, want, rtol=1e-6, atol=1e-6)


@pytest.mark.cuda_refuses("no bias")
def test_many_rows_share_a_bias_whose_rows_are_not_aligned(backend):
    check(backend, *backend.qkv(8, 1, 1, 81, 81, 16), bias=torch.randn(1, 1, 81, 81).half())
