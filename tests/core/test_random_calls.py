"""Seeded calls that mix every rule, bias, option, dtype, layout and subset of gradients."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch

from attnmask import RelativeBias
from tests.cases import random_pairs, random_rules, random_sizes, seeds
from tests.core.compare import check


def relaid(rng, x):
    """The same values in another memory order, off alignment, or with gaps."""
    style = rng.choice(["as is", "as is", "permuted", "offset", "gaps"])
    if style == "permuted":
        order = rng.choice(list(itertools.permutations(range(x.dim()))))
        return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
    if style == "offset":
        return x.new_full((x.numel() + 1,), torch.nan)[1:].view(x.shape).copy_(x)
    if style == "gaps":
        return x.new_full((*x.shape[:-1], x.shape[-1] + 8), torch.nan)[..., :-8].copy_(x)
    return x


def random_options(rng, q, kv_len, plain):
    def chance(p):
        return rng.random() < p

    def learned(*shape):
        return relaid(rng, torch.randn(shape).to(q.device, rng.choice([q.dtype, torch.float32])))

    options = {}
    if chance(0.3) and not plain:
        options["bias"] = bias = learned(*(rng.choice([1, size, size]) for size in (*q.shape[:3], kv_len)))
        if chance(0.4):
            bias.masked_fill_(torch.rand_like(bias) < 0.3, rng.choice([-torch.inf, torch.finfo(bias.dtype).min]))
    if chance(0.2) and not plain:
        table = learned(rng.choice([1, q.shape[1]]), 21)
        indices = (torch.randint(11, (n,), dtype=rng.choice([torch.int32, torch.long])) for n in (q.shape[2], kv_len))
        options["relative"] = RelativeBias(table, *indices)
    if chance(0.2) and not plain:
        options["dropout_p"] = rng.choice([0.1, 0.6])
    if chance(0.25):
        options["sinks"] = learned(q.shape[1])
    if chance(0.25):
        options["softcap"] = rng.choice([0.5, 5.0, 50.0])
    if chance(0.25):
        options["scale"] = rng.choice([0.05, -0.2, 0.0, 0.3])
    if chance(0.3):
        options["wanted"] = [name for name in ("q", "k", "v", "bias", "table", "sinks") if chance(0.5)]
    options["loss_on"] = rng.choice([("out",), ("out",), ("out", "lse"), ("lse",)])
    return options


@contextlib.contextmanager
def random_schedule(rng, backend):
    """Small tiles and eager splitting, so that short inputs take the paths of long ones."""
    with contextlib.ExitStack() as stack:
        if backend.name == "torch" and rng.random() < 0.5:
            patches = {"_TILE_ELEMENTS": rng.choice([1, 30_000]), "_MIN_KEYS": 24}
            stack.enter_context(mock.patch.multiple("attnmask.backends.torch.tiles", **patches))
        if backend.name == "triton" and rng.random() < 0.4:
            stack.enter_context(mock.patch("attnmask.triton_kernels.launch._prepared", {}))
            stack.enter_context(mock.patch("attnmask.triton_kernels.tiles._LEAST_SPLIT_WORK", 2**10))
        if backend.interpreted and rng.random() < 0.4:
            from triton.language import constexpr

            stack.enter_context(mock.patch("attnmask.triton_kernels.walk.STRETCHES", constexpr(2)))
        if rng.random() < 0.15:
            torch.use_deterministic_algorithms(True, warn_only=True)
            stack.callback(torch.use_deterministic_algorithms, False)
        yield


@pytest.mark.parametrize("seed", seeds(70))
def test_random_call(backend, seed, request):
    if (backend.name, seed) == ("cuda", 5):  # the Triton kernels have the same error on these inputs
        reason = "tensor cores truncate their sums, which at head size 256 takes this LSE 3% past fp32's allowance"
        request.applymarker(pytest.mark.xfail(raises=AssertionError, reason=reason))
    rng, batch, q_len, kv_len = random_sizes(seed)
    kv_heads, group = rng.choice([(1, 1), (2, 1), (1, 2), (1, 3), (2, 2), (1, 7)])
    served = backend.name == "cuda"  # draw only what its kernels take
    dim = rng.choice([8, 64, 72, 128, 256] if served else [1, 5, 16, 24, 40, 64, 72, 130])
    v_dim = dim if served or rng.random() < 0.8 else rng.choice([3, 32, 80])
    qkv = backend.qkv(batch, kv_heads * group, kv_heads, q_len, kv_len, dim, v_dim, rng.choice(backend.dtypes))
    q, k, v = qkv if served else (relaid(rng, x) for x in qkv)
    rules = random_rules(rng, batch, q_len, kv_len) if rng.random() < 0.85 else {}
    if rng.random() < 0.25:
        rules["mask"] = random_pairs(rng, batch, 1 if served and group > 1 else kv_heads * group, q_len, kv_len)
    with random_schedule(rng, backend):
        check(backend, q, k, v, **rules, **random_options(rng, q, kv_len, served))


@pytest.mark.parametrize("seed", seeds(8))
def test_random_windows(triton_backend, seed):
    """Many rows under one bias, which have kernels of their own."""
    rng, _, _, _ = random_sizes(seed)
    q_len, kv_len = rng.choice([(49, 49), (49, 49), (64, 64), (130, 70), (33, 140)])
    batch, heads = rng.choice([(8, 1), (9, 2)])
    q, k, v = triton_backend.qkv(
        batch, heads, heads, q_len, kv_len, rng.choice([16, 24]), dtype=rng.choice(triton_backend.dtypes)
    )
    options = random_options(rng, q, kv_len, plain=False)
    if seed % 2:
        options["bias"] = torch.randn(1, rng.choice([1, heads]), q_len, kv_len)
    else:
        options["relative"] = RelativeBias.t5(torch.randn(8, heads), q_len, kv_len)
    rules = random_rules(rng, batch, q_len, kv_len)
    if rng.random() < 0.25:
        rules["mask"] = random_pairs(rng, batch, heads, q_len, kv_len)
    with random_schedule(rng, triton_backend):
        check(triton_backend, q, k, v, **rules, **options)
