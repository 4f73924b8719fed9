"""Kinds of input that have broken other attention libraries."""

import itertools

import pytest
import torch

import attnmask
from attnmask import Mask, RelativeBias, reference
from tests.core.compare import Backend, check
from tests.watch import poisoned_allocations


def test_empty_rows(backend):
    mask = torch.zeros(1, 1, 8, 8, dtype=torch.bool)
    mask[..., :4, :4] = True
    found = check(backend, *backend.qkv(1, 2, 2, 8, 8, 16), mask=mask)
    assert (found["lse"][:, :, 4:] == -torch.inf).all()
    assert not any(found[name][:, :, 4:].any() for name in ("out", "q", "k", "v"))


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0), (2, 2, 0, 0)])
@pytest.mark.parametrize(
    "given", ["nothing", "rules", "dense", pytest.param("parameters", marks=pytest.mark.cuda_refuses("no bias"))]
)
def test_empty_sizes(backend, sizes, given):
    batch, heads, q_len, kv_len = sizes
    options = {
        "nothing": {},
        "rules": {"key_mask": torch.ones(batch, kv_len, dtype=torch.bool), "causal": True},
        "dense": {"mask": torch.ones(batch, 1, q_len, kv_len, dtype=torch.bool)},
        "parameters": {"bias": torch.randn(1, heads, q_len, kv_len), "sinks": torch.randn(heads)},
    }[given]
    found = check(backend, *backend.qkv(batch, heads, heads, q_len, kv_len, 8), garbage=False, **options)
    assert not found["k"].any() and not found["v"].any()


@pytest.mark.cuda_refuses("no bias")
def test_a_row_of_the_most_negative_bias_is_hidden(backend):
    for dtype, bias_dtype in [(dtype, dtype) for dtype in backend.dtypes] + [(torch.float16, torch.float32)]:
        bias = torch.randn(1, 1, 5, 70).to(bias_dtype)
        bias[:, :, 2] = torch.finfo(bias_dtype).min
        bias[:, :, 3, 1:] = torch.finfo(bias_dtype).min * 0.7
        found = check(backend, *backend.qkv(1, 2, 1, 5, 70, 16, dtype=dtype), bias=bias)
        assert not found["out"][:, :, 2].any() and not found["bias"][:, :, 2].any()


@pytest.mark.parametrize("value", [-1e9, -1.6e38])
@pytest.mark.cuda_refuses("no bias")
def test_a_very_negative_bias_is_a_bias(backend, value):
    q, k, v = backend.qkv(1, 1, 1, 3, 700, 16, dtype=backend.widest)
    out = backend.attention(q, k, v.requires_grad_(), bias=torch.full((1, 1, 3, 700), value))
    out.sum().backward()
    torch.testing.assert_close(out, v.mean(2, keepdim=True).expand_as(out))
    torch.testing.assert_close(v.grad, torch.full_like(v, 3 / 700))


@pytest.mark.cuda_refuses("no bias")
def test_a_mask_hides_whatever_bias_lies_beneath(backend):
    q, k, v = backend.qkv(1, 1, 1, 70, 70, 16)
    bias = torch.randn(1, 1, 70, 70)
    spoiled = bias + torch.tensor([torch.nan, torch.inf]).repeat(70, 35).triu(1)
    results = [backend.attention(q, k, v, bias=x, causal=True) for x in (bias, spoiled)]
    assert torch.equal(*results)


@pytest.mark.parametrize("rule", ["kv_lengths", "key_mask", "segment_ids", "mask"])
def test_garbage_in_a_cache(backend, rule):
    lengths = torch.tensor([32, 64, 96, 48])
    filled = torch.arange(128) < lengths[:, None]
    rules = {
        "kv_lengths": {"kv_lengths": lengths, "causal": True},
        "key_mask": {"key_mask": filled & (torch.arange(128) % 40 != 7)},
        "segment_ids": {"segment_ids": filled, "pad_id": 0, "q_offset": lengths - 3},
        "mask": {"mask": filled[:, None, None].repeat(1, 1, 5, 1)},
    }[rule]
    check(backend, *backend.qkv(4, 2, 1, 5, 128, 32), **rules)


def test_garbage_between_documents(backend):
    ids = torch.tensor([1] * 20 + [0] * 5 + [2] * 30 + [0] * 70 + [3] * 9 + [0])[None]
    check(backend, *backend.qkv(1, 2, 2, 135, 135, 32), segment_ids=ids, pad_id=0)


def test_garbage_between_the_documents_of_neighbouring_live_queries(backend):
    ids, q_ids = torch.tensor([[1] * 9 + [7] * 4 + [2] * 9]), torch.tensor([[1, 1, 2, 2]])
    check(backend, *backend.qkv(1, 1, 1, 4, 22, 16), segment_ids=ids, q_segment_ids=q_ids)
    check(backend, *backend.qkv(1, 1, 1, 22, 4, 16), segment_ids=q_ids, q_segment_ids=ids)


@pytest.mark.cuda_refuses("no bias")
def test_garbage_just_before_a_range_that_is_rounded_down_for_a_bias(backend):
    check(
        backend, *backend.qkv(1, 1, 1, 5, 64, 16), key_mask=torch.arange(64)[None] >= 3, bias=torch.randn(1, 1, 5, 64)
    )


def test_nan_in_a_live_token_is_not_hidden(backend):
    q, k, v = backend.qkv(1, 1, 1, 40, 40, 16)
    k[:, :, 30] = torch.nan
    assert backend.attention(q, k, v, causal=True)[:, :, 30:].isnan().all()


def test_tokens_past_the_last_offset_are_zero(backend):
    offsets = torch.tensor([0, 300, 300, 944], dtype=torch.int32, device=backend.device)
    qkv = [x[0].transpose(0, 1).requires_grad_() for x in backend.qkv(1, 1, 1, 946, 946, 16)]
    with poisoned_allocations():
        out = attnmask.varlen_attention(*qkv, offsets, offsets, causal=True, window=(20, -1), backend=backend.name)
        out.backward(torch.ones_like(out))
    for result in (out, *(x.grad for x in qkv)):
        assert result.isfinite().all() and result[:944].any() and not result[944:].any()


@pytest.mark.parametrize("kv_len", [64, 77])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_logits(backend, kv_len, sign):
    """Whole numbers, so that the scores are exact: all near 2 ** 20, and differing by a few."""
    q, k, v = backend.qkv(1, 1, 1, 70, kv_len, 16, dtype=backend.widest)
    q, k = q.round(), k.round()
    q[..., 0], k[..., 0] = sign * 1024, 1024
    found = check(backend, q, k, v, scale=1.0, wanted=["v"], loss_on=["out"])
    q[..., 0] = 0  # a shift of all of a row's scores changes nothing
    torch.testing.assert_close(found["out"], backend.attention(q, k, v, scale=1.0))


def test_saturated_softmax(backend):
    q, k, v = backend.qkv(1, 2, 2, 70, 77, 32, dtype=backend.widest)
    check(backend, q * 200, k * 200, v)


def test_constant_values_do_not_drift(backend):
    dtype = torch.float16 if backend.interpreted else torch.bfloat16
    q, k, v = backend.qkv(1, 2, 2, 200, 333, 64, dtype=dtype)
    ones = torch.ones_like(v)
    ours, plain = backend.attention(q * 2, k, ones), reference.attention(q * 2, k, ones, dtype=dtype)[0]
    assert (ours.double() - 1).abs().max() <= (plain.double() - 1).abs().max()
    assert (ours.double() - 1).mean().abs() <= (plain.double() - 1).mean().abs()


@pytest.mark.parametrize(("q_len", "kv_len"), [(16, 2000), (130, 300)])
@pytest.mark.parametrize("masked", [False, True])
def test_off_centre_keys_and_values(backend, monkeypatch, q_len, kv_len, masked):
    monkeypatch.setattr("attnmask.backends.torch.tiles._TILE_ELEMENTS", 1)
    rules = {"key_mask": torch.arange(kv_len)[None] > 0} if masked else {}
    for dtype in set(backend.dtypes) - {torch.float32}:
        q, k, v = backend.qkv(1, 1, 1, q_len, kv_len, 64, dtype=dtype)
        check(backend, q, k + 3, v + 3, wanted="q", loss_on=["out"], **rules)


def test_huge_scores_lose_no_weight_in_the_backward_pass(backend):
    q, k, v = backend.qkv(1, 1, 1, 40, 40, 16, dtype=backend.widest)
    backend.attention(q * 1e4, k * 1e4, v.requires_grad_()).sum().backward()
    assert v.grad.float().sum() == 40 * 16


@pytest.mark.cuda_refuses("no bias")
def test_a_sink_beside_an_equally_negative_bias(backend):
    q, k, v = backend.qkv(1, 1, 1, 2, 700, 1, dtype=backend.widest)
    sinks = torch.full((1,), -1e9, requires_grad=True)
    backend.attention(q, k, torch.ones_like(v), bias=torch.full((1, 1, 2, 700), -1e9), sinks=sinks).sum().backward()
    torch.testing.assert_close(sinks.grad, torch.tensor([-2 * 700 / 701**2]))


@pytest.mark.cuda_refuses("aligned rows")
def test_overlapping_rows(backend):
    k = torch.randn(1, 1, 145).to(backend.device, backend.dtypes[-2]).unfold(2, 16, 1)
    check(backend, k[:, :, :3], k, k, garbage=False, wanted=())


def test_offsets_beyond_32_bits(backend):
    """Only the pages that are touched take memory."""
    memory = torch.empty(2**31 + 2**26, dtype=torch.float16, device=backend.device)
    q, k, _ = backend.qkv(3, 2, 2, 5, 70, 16)
    for strides in ((16, 48, 2**25 - 2**21, 1), (2**30 + 2**20, 16, 32, 1), (16, 2**31, 48, 1)):
        far = memory.as_strided(k.shape, strides).copy_(k)
        check(backend, q, far, far, garbage=False)


@pytest.mark.cuda_refuses("no bias")
def test_a_bias_with_offsets_beyond_32_bits(backend):
    bias = torch.empty_strided(
        (1, 1, 5, 70), (0, 0, 2**29 + 8, 1), dtype=torch.float16, device=backend.device
    ).normal_()
    check(backend, *backend.qkv(3, 2, 2, 5, 70, 16), bias=bias, garbage=False, wanted="qkv")


@pytest.mark.gpu
def test_a_dense_mask_of_more_than_2_to_the_31_pairs(backend):
    if backend.name == "torch":
        pytest.skip("too slow on a CPU")
    length = 46_400
    q, k, v = backend.qkv(1, 1, 1, length, length, 64)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=q.device).tril_()
    mask[..., -1, ::3] = False
    want, _ = reference.attention(q[:, :, -2:], k, v, mask[:, :, -2:])
    torch.testing.assert_close(backend.attention(q, k, v, mask)[:, :, -2:], want.half())


def test_a_batch_of_65536(backend):
    if backend.name != "torch" and backend.device.type == "cpu":
        pytest.skip("too slow to interpret or simulate; every launch has a one-dimensional grid")
    check(backend, *backend.qkv(65_536, 1, 1, 3, 3, 8), segment_ids=torch.randint(2, (65_536, 3)))


def test_layouts(backend):
    q, k, v = backend.qkv(2, 16, 16, 1, 43, 8)
    check(
        backend,
        q,
        k.contiguous(),
        v.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
        bias=None if backend.name == "cuda" else torch.randn(2, 16, 1, 43),
    )


@pytest.mark.cuda_refuses("aligned rows")
def test_broadcast_inputs(backend):
    q, k, v = backend.qkv(1, 1, 1, 20, 33, 16)
    check(backend, q.expand(2, 2, -1, -1), k.expand(2, 2, -1, -1), v[:, :, :1].expand(2, 2, 33, -1), causal=True)


@pytest.mark.parametrize("v_dim", [16, 8])
def test_the_output_follows_the_memory_order_of_q(backend, v_dim):
    q, k, v = backend.qkv(2, 3, 3, 5, 7, 16, v_dim)
    assert backend.attention(q, k, v).transpose(1, 2).is_contiguous()
    assert backend.attention(q.contiguous(), k, v).is_contiguous()


@pytest.mark.cuda_refuses("aligned rows")
def test_saved_tensors_that_come_back_with_other_strides(backend):
    def reversed_layout(x):
        return torch.empty_permuted(x.shape, list(range(x.dim()))[::-1], dtype=x.dtype, device=x.device).copy_(x)

    qkv = [x.requires_grad_() for x in backend.qkv(2, 2, 1, 40, 40, 16)]
    mask = torch.rand(2, 1, 40, 40) < 0.5
    want = torch.autograd.grad(backend.attention(*qkv, mask).sum(), qkv)
    with torch.autograd.graph.saved_tensors_hooks(reversed_layout, lambda x: x):
        out = backend.attention(*qkv, mask)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), qkv), want)


@pytest.mark.parametrize(
    ("group", "q_len", "dim", "v_dim"),
    [
        (3, 1, 80, 80),
        (6, 33, 96, 96),
        (71, 2, 64, 64),
        (2, 20, 192, 128),
        pytest.param(1, 20, 512, 512, marks=pytest.mark.cuda_refuses("head sizes")),
        pytest.param(1, 3, 300, 1, marks=pytest.mark.cuda_refuses("head sizes")),
    ],
)
def test_odd_sizes(backend, group, q_len, dim, v_dim):
    check(backend, *backend.qkv(1, group, 1, q_len, 45, dim, v_dim), causal=True)


def test_few_queries_against_a_long_cache(backend):
    rules = {"kv_lengths": torch.tensor([2500, 0, 70]), "key_mask": torch.arange(2600)[None] >= 33, "causal": True}
    check(backend, *backend.qkv(3, 4, 1, 2, 2600, 64), sinks=torch.randn(4), wanted=["q", "sinks"], **rules)


def test_a_hole_in_a_range_of_many_steps(backend):
    token = torch.arange(4200)[None]
    check(backend, *backend.qkv(1, 1, 1, 3, 4200, 8), key_mask=(token - 1000).abs() > 300, wanted="q")
    check(
        backend,
        *backend.qkv(1, 1, 1, 4200, 3, 8),
        segment_ids=token[:, :3] * 0,
        q_segment_ids=token // 700 % 2,
        wanted="kv",
    )


def test_a_step_that_only_the_last_query_of_a_tile_sees(backend):
    token = torch.arange(128)[None]
    check(backend, *backend.qkv(1, 1, 1, 128, 128, 16), key_mask=(token >= 63) & (token != 70), causal=True)


def test_steps_that_straddle_the_words_of_a_dense_mask(backend):
    inner = torch.arange(100) >= 5
    check(
        backend, *backend.qkv(1, 1, 1, 100, 100, 16), mask=(torch.rand(1, 1, 100, 100) < 0.5) & inner & inner[:, None]
    )


def test_shared_prefixes_equal_the_unshared_batch(backend):
    branches = torch.tensor([0] * 70 + [1] * 70 + [2] * 70)[None]
    q, k, v = backend.qkv(1, 2, 1, 210, 210, 16)
    shared = check(backend, q, k, v, branch_ids=branches, causal=True)["out"]
    second = (branches[0] != 1).to(q.device)
    apart = backend.attention(*(x[:, :, second] for x in (q, k, v)), causal=True)
    torch.testing.assert_close(shared[:, :, second], apart, atol=1e-3, rtol=1e-3)


def test_causal_alignment():
    assert Mask(causal=True, q_len=2, kv_len=5).to_dense().sum(3).flatten().tolist() == [4, 5]
    assert Mask(causal=True, q_len=5, kv_len=2).to_dense().sum(3).flatten().tolist() == [0, 0, 0, 1, 2]


def test_a_window_counts_both_ends():
    assert Mask(causal=True, window=(3, 0), kv_len=9).to_dense()[0, 0, 8].nonzero().flatten().tolist() == [5, 6, 7, 8]


def test_a_key_mask_leaves_the_queries_alone(backend):
    q_len = 410 if backend.interpreted else 4096
    found = check(
        backend, *backend.qkv(1, 1, 1, q_len, 300, 16), key_mask=torch.arange(300)[None] % 200 < 77, wanted=()
    )
    assert found["out"].any(3).all()


def test_a_static_cache_with_left_padding(backend):
    slot = torch.arange(32)
    rules = {"key_mask": slot >= torch.tensor([[0], [2]]), "kv_lengths": torch.tensor([5]), "causal": True}
    found = check(backend, *backend.qkv(2, 2, 1, 5, 32, 16), **rules)
    assert not found["k"][:, :, 5:].any()


@pytest.mark.parametrize("wanted", [*itertools.combinations(("q", "k", "v", "bias", "sinks"), 1), ("q", "v")])
def test_some_gradients_only(backend, wanted):
    parameters = {"bias": torch.randn(1, 2, 9, 20), "sinks": torch.randn(2)} if backend.name != "cuda" else {}
    check(backend, *backend.qkv(2, 2, 1, 9, 20, 16), causal=True, wanted=wanted, **parameters)


def test_a_loss_on_the_lse_alone(backend):
    found = check(backend, *backend.qkv(1, 2, 1, 9, 5, 16), causal=True, sinks=torch.randn(2), loss_on=["lse"])
    assert found["q"].any() and not found["v"].any()


@pytest.mark.parametrize("sink", [-torch.inf, -1e4, 1e4])
def test_extreme_sinks(backend, sink):
    check(backend, *backend.qkv(1, 1, 1, 9, 5, 16), causal=True, sinks=torch.tensor([sink]))


@pytest.mark.parametrize("softcap", [0.01, 1e7])
def test_extreme_softcaps(backend, softcap):
    check(backend, *backend.qkv(1, 1, 1, 9, 50, 16, dtype=backend.widest), softcap=softcap)


def test_deterministic_mode_repeats_every_bit(backend, monkeypatch):
    batch, length, runs = (8, 70, 2) if backend.interpreted else (32, 333, 30 if backend.device.type == "cuda" else 2)
    q, k, v = backend.qkv(batch, 1, 1, length, length, 32)
    options = {"causal": True}
    if backend.name != "cuda":
        options |= {
            "bias": torch.randn(1, 1, length, length),
            "relative": RelativeBias.t5(torch.randn(8, 1), length, length),
        }
    if backend.name == "triton":
        monkeypatch.setattr("attnmask.triton_kernels.backward_pass._STRIP_PAIRS", 1)
    if backend.interpreted:  # it runs blocks in order, so look for the cause instead of the effect
        monkeypatch.setattr("triton.runtime.interpreter.interpreter_builder.create_atomic_rmw", None)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        results = [torch.manual_seed(0) and check(backend, q, k, v, **options) for _ in range(runs)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(result[name], results[0][name]) for result in results for name in result)


def test_bad_values_stay_within_bounds(triton_backend, monkeypatch):
    """On a GPU the host cannot see them. The simulator checks each address."""
    monkeypatch.setattr("attnmask.core.passes._check_table_indices", lambda *args: None)
    q, k, v = triton_backend.qkv(1, 1, 1, 20, 20, 16)
    wild = torch.tensor([-(2**40), 2**40, 3, -1] * 5)
    check(triton_backend, q, k, v, relative=RelativeBias(torch.randn(1, 9), wild, wild.flip(0)))
    check(triton_backend, q, k, v, causal=True, kv_lengths=torch.tensor([2**50]), q_offset=torch.tensor([-3]))


def test_falling_and_overrunning_offsets_have_a_meaning(triton_backend, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # where the host can tell, it raises
    bad, meant = (torch.tensor(x, device=triton_backend.device) for x in ([-5, 9, 4, 15, 99], [0, 9, 9, 15, 20]))
    with attnmask.use_backend("triton"):
        masks = [Mask.from_cu_seqlens(offsets, offsets, 20, 20, causal=True) for offsets in (bad, meant)]
    assert all(torch.equal(a, b) for a, b in zip(*(mask.plan for mask in masks), strict=True))


@pytest.mark.parametrize("rules", [{}, {"causal": True}, {"causal": True, "q_offset": 5}])
@pytest.mark.parametrize("loss_on", [["out"], ["out", "lse"]])
@pytest.mark.parametrize("gain", [1, 200])
def test_calls_that_may_reach_torchs_fused_cpu_kernel(rules, loss_on, gain):
    cpu = Backend("torch", torch.device("cpu"), (torch.bfloat16, torch.float16, torch.float32))
    for dtype in cpu.dtypes[-1:] if gain > 1 else cpu.dtypes:
        q, k, v = cpu.qkv(2, 4, 2, 150, 150, 32, dtype=dtype)
        check(cpu, q * gain, (k * gain).contiguous(), v, loss_on=loss_on, **rules)
