"""`varlen_attention`, the SDPA drop-in, `merge`, `RelativeBias`'s constructors and dropout."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import attnmask
from attnmask import Mask, RelativeBias, attention, reference
from attnmask.core import dropout


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(found, want, inputs):
    torch.testing.assert_close(found, want)
    grad = torch.randn_like(want)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, grad) for out in (found, want)))


@pytest.mark.parametrize("rules", [{}, {"causal": True}, {"window": (2, -1)}, {"window": (-1, 1), "causal": True}])
def test_varlen_equals_each_sequence_alone(rules):
    cu_q, cu_k = [0, 3, 3, 12, 14], [0, 7, 9, 13, 13]
    q, k, v = inputs = leaves((14, 4, 8), (13, 2, 8), (13, 2, 5))
    out, lse = attnmask.varlen_attention(*inputs, torch.tensor(cu_q), torch.tensor(cu_k), return_lse=True, **rules)
    rules = rules | {"window": tuple(None if bound < 0 else bound for bound in rules.get("window", (-1, -1)))}
    apart = []
    for (i, i_end), (j, j_end) in zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True):
        rows = (x.transpose(0, 1)[None] for x in (q[i:i_end], k[j:j_end], v[j:j_end]))
        apart.append(reference.attention(*rows, reference.allowed(i_end - i, j_end - j, **rules)))
    want, want_lse = (torch.cat(parts, 2)[0] for parts in zip(*apart, strict=True))
    assert out.is_contiguous()
    torch.testing.assert_close(lse, want_lse)
    assert_same_with_gradients(out, want.transpose(0, 1), inputs)


def test_varlen_with_no_sequence():
    x, offsets = torch.randn(3, 2, 8), torch.zeros(1, dtype=torch.int32)
    assert not attnmask.varlen_attention(x, x, x, offsets, offsets).any()
    assert attnmask.varlen_attention(x[:0], x[:0], x[:0], offsets, offsets).shape == (0, 2, 8)


SDPA_SHAPES = [
    ((2, 4, 5, 8), (2, 4, 7, 8), (5, 7)),
    ((2, 4, 7, 8), (2, 4, 2, 8), (4, 1, 2)),
    ((2, 4, 5, 8), (1, 1, 7, 8), (2, 1, 1, 7)),
    ((2, 1, 5, 8), (2, 3, 7, 8), (2, 3, 5, 1)),
    ((3, 5, 8), (3, 7, 8), (3, 5, 7)),
    ((5, 8), (7, 8), (1, 7)),
    ((2, 3, 4, 5, 8), (3, 4, 7, 8), (3, 1, 5, 7)),
    ((2, 3, 4, 5, 8), (2, 3, 4, 7, 8), (5, 7)),
]


@pytest.mark.parametrize(("q_shape", "k_shape", "mask_shape"), SDPA_SHAPES)
@pytest.mark.parametrize("kind", ["none", "causal", "bool", "float"])
def test_sdpa_means_what_torchs_does(q_shape, k_shape, mask_shape, kind):
    *inputs, bias = leaves(q_shape, k_shape, k_shape, mask_shape)
    visible = torch.rand(mask_shape) < 0.7
    options = {"is_causal": kind == "causal", "scale": 0.3}
    functions = attnmask.scaled_dot_product_attention, F.scaled_dot_product_attention
    masks = [{"bool": visible, "float": bias.masked_fill(~visible, -torch.inf)}.get(kind) for _ in functions]
    results = [function(*inputs, mask, **options) for function, mask in zip(functions, masks, strict=True)]
    assert_same_with_gradients(*results, inputs + [bias] * (kind == "float"))


def test_sdpa_with_grouped_heads():
    inputs = leaves((2, 6, 5, 8), (2, 3, 7, 8), (2, 2, 7, 4))
    results = [
        f(*inputs, enable_gqa=True) for f in (attnmask.scaled_dot_product_attention, F.scaled_dot_product_attention)
    ]
    assert_same_with_gradients(*results, inputs)


@pytest.mark.parametrize(("make", "offset"), [(causal_lower_right, 2), (causal_upper_left, 0)])
def test_sdpa_takes_torchs_causal_biases(make, offset):
    inputs = leaves((1, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8))
    want = F.scaled_dot_product_attention(*inputs, torch.ones(5, 7).tril(offset).bool())
    torch.testing.assert_close(attnmask.scaled_dot_product_attention(*inputs, make(5, 7)), want)


def test_sdpa_plans_what_a_float_mask_hides():
    q, k, v = torch.randn(3, 1, 1, 9, 8)
    mask = torch.zeros(9, 9)
    mask[:, 4:] = mask[0] = torch.finfo(torch.float32).min
    k[:, :, 4:] = v[:, :, 4:] = torch.nan
    out = attnmask.scaled_dot_product_attention(q, k, v, mask)
    assert not out[:, :, 0].any()
    torch.testing.assert_close(out[:, :, 1:], F.scaled_dot_product_attention(q[:, :, 1:], k[:, :, :4], v[:, :, :4]))


def test_a_mask_of_one_row_serves_any_number_of_queries():
    q, k, v = leaves((2, 2, 5, 8), (2, 1, 7, 8), (2, 1, 7, 8))
    pairs = torch.rand(2, 2, 1, 7) < 0.6
    torch.testing.assert_close(attention(q, k, v, Mask.from_dense(pairs)), reference.attention(q, k, v, pairs)[0])


def test_the_op_takes_tensor_offsets_and_a_relative_bias():
    q, k, v, table = leaves((2, 2, 3, 8), (2, 1, 7, 8), (2, 1, 7, 8), (8, 2))
    offsets, relative = torch.tensor([0, 4]), RelativeBias.t5(table, 3, 7)
    found = torch.ops.attnmask.attention(
        q, k, v, causal=True, q_offsets=offsets, relative_bias=[relative.table, relative.q_index, relative.k_index]
    )
    assert torch.equal(found, attention(q, k, v, causal=True, q_offset=offsets, bias=relative))


def test_merge_equals_one_pass():
    q, k, v, sinks = inputs = leaves((2, 2, 9, 8), (2, 2, 7, 8), (2, 2, 7, 8), (2,))
    pairs = reference.allowed(9, 7, causal=True)
    for sinks in (None, inputs[3]):
        parts = [
            attention(q, k[:, :, keys], v[:, :, keys], pairs[..., keys], sinks=sink, return_lse=True)
            for keys, sink in ((slice(0, 3), sinks), (slice(3, 3), None), (slice(3, 7), None))
        ]
        results = attnmask.merge(*zip(*parts, strict=True)), reference.attention(q, k, v, pairs, sinks=sinks)
        torch.testing.assert_close(results[0][1], results[1][1])
        losses = (out + lse.exp()[..., None] for out, lse in results)
        assert_same_with_gradients(*losses, inputs[: 3 if sinks is None else 4])


def test_merging_empty_results_stays_empty():
    outs, lses = torch.full((2, 3, 4), torch.nan).half(), torch.full((2, 3), -torch.inf, requires_grad=True)
    out, lse = attnmask.merge(outs, lses)
    assert out.dtype == torch.float16 and not out.any() and (lse == -torch.inf).all()
    assert not torch.autograd.grad(out.sum(), lses)[0].any()


@pytest.mark.parametrize("size", [(3, 5), (2, 3, 4)])
def test_window_conventions(size):
    table = torch.randn(2, *(2 * side - 1 for side in size))
    cells = torch.cartesian_prod(*map(torch.arange, size))
    key_minus_query, centre = cells - cells[:, None], torch.tensor(size) - 1
    by_key, by_query = (
        table[(slice(None), *(centre + shift).unbind(2))] for shift in (key_minus_query, -key_minus_query)
    )
    assert torch.equal(RelativeBias.window(table.flatten(1), size).to_dense()[0], by_key)
    assert torch.equal(RelativeBias.swin(table.flatten(1).T, size).to_dense()[0], by_query)


@pytest.mark.parametrize("bidirectional", [True, False])
def test_t5_buckets_are_transformers(bidirectional):
    modeling = pytest.importorskip("transformers.models.t5.modeling_t5")
    table, ahead = torch.randn(32, 3), torch.arange(400) - torch.arange(150, 200)[:, None]
    buckets = modeling.T5Attention._relative_position_bucket(ahead, bidirectional, 32, 128)
    found = RelativeBias.t5(table, 50, 400, bidirectional=bidirectional, q_offset=150)
    assert torch.equal(found.to_dense()[0], table[buckets].permute(2, 0, 1))


def test_alibi():
    slopes = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8])
    distance = torch.tensor([[2.0, 1, 0, 1], [3, 2, 1, 0]])
    torch.testing.assert_close(RelativeBias.alibi(6, 2, 4).to_dense()[0], -slopes[:, None, None] * distance)


@pytest.mark.cuda_refuses("no dropout")
def test_dropout_follows_the_generator(backend):
    q, k, v = backend.qkv(1, 2, 2, 20, 20, 16)
    torch.manual_seed(3)
    first, second = (backend.attention(q, k, v, dropout_p=0.5) for _ in range(2))
    torch.manual_seed(3)
    assert torch.equal(backend.attention(q, k, v, dropout_p=0.5), first) and not torch.equal(first, second)
    assert not backend.attention(q, k, v, dropout_p=1.0).any()


@pytest.mark.parametrize("seed", [0, 1, 2**62 - 1])
def test_dropout_draws_look_independent(seed):
    side = 1024
    kept = dropout.kept(torch.tensor(seed), torch.arange(side)[:, None], torch.arange(side), 0.3)
    unit = (kept.double() - 0.7) / (0.7 * 0.3) ** 0.5
    assert unit.mean().abs() < 5 / side
    rectangles = unit[:-1, :-1] * unit[1:, :-1] * unit[:-1, 1:] * unit[1:, 1:]
    assert rectangles.mean().abs() < 5 / side
    for lines in (unit, unit.T):
        assert lines.mean(1).abs().max() < 5 / side**0.5
        assert (lines @ lines.T / side).triu(1).abs().max() < 6 / side**0.5


def test_explain_names_the_backend_and_the_reason():
    q = torch.randn(1, 1, 4, 8)
    assert attnmask.explain(q, q, q, causal=True)["backward"] == ("torch", "the tensors are not on an NVIDIA GPU")


@pytest.mark.parametrize(
    "switch",
    [
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.set_float32_matmul_precision('high')",
        "torch.backends.fp32_precision = 'tf32'",
    ],
)
@pytest.mark.triton
def test_fp32_stays_accurate_until_tf32_is_switched_on(triton_backend, switch):
    if triton_backend.interpreted:
        pytest.skip("the interpreter has no tensor cores")
    qkv = triton_backend.qkv(1, 1, 1, 70, 70, 32, dtype=torch.float32)
    exact = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in qkv))

    def error():
        return (triton_backend.attention(*qkv) - exact).abs().max()

    accurate = error()
    try:
        exec(switch)
        assert 4 * accurate < 2.0**-18 and 4 * accurate < error() < 2.0**-11  # TF32's own rounding
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"
        torch.backends.mkldnn.matmul.fp32_precision = "none"
