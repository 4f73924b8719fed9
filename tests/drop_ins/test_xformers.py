"""`attnmask.xformers` against each bias's meaning, written out densely, and against xformers' own where installed."""

import pytest
import torch

import attnmask
import attnmask.xformers as xops
from attnmask import reference
from tests.drop_ins.dense import DEVICE, assert_same, compiled_once, one_sequence, randn

QUERIES, KEYS, MORE_KEYS, PADDING = [3, 0, 5, 1], [6, 2, 4, 1], [6, 2, 5, 3], 7


def blocks(x, keys=KEYS):
    return x.BlockDiagonalMask.from_seqlens(QUERIES, keys)


# How each bias is built from a library `x`, its blocks' lengths, and `(left, right, top_left)` within a block.
BIASES = {
    "lower triangular": (lambda x: x.LowerTriangularMask(), [4], [7], (-1, 0, True)),
    "lower triangular, few keys": (lambda x: x.LowerTriangularMask(), [7], [4], (-1, 0, True)),
    "bottom right": (lambda x: x.LowerTriangularFromBottomRightMask(), [4], [7], (-1, 0)),
    "last keys": (lambda x: x.LowerTriangularFromBottomRightMask().make_local_attention(3), [4], [7], (2, 0)),
    "local": (lambda x: x.LocalAttentionFromBottomRightMask(2, 1), [4], [7], (2, 1)),
    "blocks": (blocks, QUERIES, KEYS, ()),
    "square causal blocks": (lambda x: blocks(x, None).make_causal(), QUERIES, QUERIES, (-1, 0)),
    "causal blocks": (lambda x: blocks(x).make_causal(), QUERIES, KEYS, (-1, 0, True)),
    "local blocks": (lambda x: blocks(x).make_local_attention(2), QUERIES, KEYS, (1, 0, True)),
    "bottom right blocks": (lambda x: blocks(x, MORE_KEYS).make_causal_from_bottomright(), QUERIES, MORE_KEYS, (-1, 0)),
    "bottom right local blocks": (
        lambda x: blocks(x, MORE_KEYS).make_local_attention_from_bottomright(2),
        *(QUERIES, MORE_KEYS, (1, 0)),
    ),
    "padded": (lambda x: x.BlockDiagonalPaddedKeysMask.from_seqlens(QUERIES, PADDING, KEYS), QUERIES, KEYS, ()),
    "padded causal": (
        lambda x: x.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(QUERIES, PADDING, KEYS),
        *(QUERIES, KEYS, (-1, 0)),
    ),
    "padded last keys": (
        lambda x: x.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local(QUERIES, PADDING, KEYS, 2),
        *(QUERIES, KEYS, (1, 0)),
    ),
    "padded local": (
        lambda x: x.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens_local(QUERIES, PADDING, KEYS, 1, 2),
        *(QUERIES, KEYS, (1, 2)),
    ),
}


def with_dense_bias(q, k, v, bias):
    return reference.attention(*(x.transpose(1, 2) for x in (q, k, v)), bias=bias)[0].transpose(1, 2)


def inputs(name):
    _, q_lengths, kv_lengths, _ = BIASES[name]
    kv_len = PADDING * len(kv_lengths) if "padded" in name else sum(kv_lengths)
    return randn(1, sum(q_lengths), 2, 8, requires_grad=True), randn(2, 1, kv_len, 2, 8, requires_grad=True)


@pytest.mark.parametrize("name", BIASES)
def test_each_bias(name):
    build, q_lengths, kv_lengths, window = BIASES[name]
    bias, (q, kv) = build(xops).to(DEVICE), inputs(name)
    slots = kv[:, 0].split(PADDING if "padded" in name else kv_lengths, 1)
    keys = [part[:, :length] for part, length in zip(slots, kv_lengths, strict=True)]
    wanted = torch.cat([one_sequence(x, *y, *window)[0] for x, y in zip(q[0].split(q_lengths), keys, strict=True)])
    dense = bias.materialize((1, 2, q.shape[1], kv.shape[2]), device=DEVICE)
    assert_same(with_dense_bias(q, *kv, dense)[0].float(), wanted)
    unseen = (dense[0, 0] == -torch.inf).all(0)[:, None, None]
    out = xops.memory_efficient_attention(q, *kv.masked_fill(unseen, torch.nan), bias)
    assert out.is_contiguous()
    assert_same(out[0], wanted, (q, kv))


@pytest.mark.parametrize("name", BIASES)
def test_against_the_librarys_own_biases(name):
    theirs, (q, kv) = BIASES[name][0](pytest.importorskip("xformers.ops.fmha.attn_bias")), inputs(name)
    shape = (1, 2, q.shape[1], kv.shape[2])
    dense = theirs.materialize(shape, device=DEVICE)
    assert torch.equal(BIASES[name][0](xops).materialize(shape, device=DEVICE), dense)
    assert_same(xops.memory_efficient_attention(q, *kv, theirs), with_dense_bias(q, *kv, dense))


def test_every_class_is_tested():
    tested = {type(build(xops)).__name__ for build, *_ in BIASES.values()}
    assert set(xops.__all__) - tested == {
        "AttentionBias",
        "LowerTriangularMaskWithTensorBias",
        "memory_efficient_attention",
    }


@pytest.mark.parametrize("causal", [False, True])
def test_a_tensor_bias_over_keys_that_are_no_multiple_of_8(causal):
    q, kv, bias = randn(2, 35, 2, 8), randn(2, 2, 70, 2, 8), randn(2, 1, 1, 70, requires_grad=True)
    expanded = bias.expand(2, 2, 35, 70)
    given = xops.fmha.LowerTriangularMask().add_bias(expanded) if causal else expanded
    dense = given.materialize(expanded.shape, device=DEVICE) if causal else expanded
    assert_same(xops.memory_efficient_attention(q, *kv, given), with_dense_bias(q, *kv, dense), (bias,))


def test_one_head_with_no_axis():
    q, k, v, bias = randn(3, 5, 8), randn(3, 7, 8), randn(3, 7, 4), randn(3, 5, 7)
    wanted = (q.double() @ k.double().mT * 0.3 + bias).softmax(2) @ v.double()
    assert_same(xops.memory_efficient_attention(q, k, v, bias, 0.0, 0.3), wanted)


@pytest.mark.parametrize("learning", [False, True])
@pytest.mark.parametrize("bias_heads", [(1, 1), (2, 1), (2, 3)])
def test_groups(learning, bias_heads):
    q, bias = randn(2, 5, 2, 3, 8, requires_grad=True), randn(2, *bias_heads, 5, 7)
    k, v = (randn(2, 7, 2, 1, 8).expand(2, 7, 2, 3, 8).requires_grad_(learning) for _ in "kv")
    wanted = with_dense_bias(*(x.flatten(2, 3) for x in (q, k, v)), bias.expand(2, 2, 3, 5, 7).flatten(1, 2))
    with torch.profiler.profile(record_shapes=True) as profile:
        out = xops.memory_efficient_attention(q, k, v, bias)
    assert_same(out, wanted.unflatten(2, (2, 3)), (q, k, v) if learning else (q,))
    (call,) = [event for event in profile.events() if event.name == "attnmask::_fwd"]
    assert call.input_shapes[1] == [2, 6 if learning else 2, 7, 8]


def test_tensor_lists_are_joined_and_split():
    qs, ks = [randn(2, 3, 2, 8), randn(1, 5, 2, 8)], [randn(2, 4, 2, 8), randn(1, 2, 2, 8)]
    bias, x = xops.BlockDiagonalMask.from_tensor_list(qs)
    found = bias.make_causal().split(xops.memory_efficient_attention(x, x, x, bias))
    torch.testing.assert_close(found, [xops.memory_efficient_attention(q, q, q) for q in qs])
    bias, q, k, v = xops.BlockDiagonalMask.from_tensor_lists_qkv(qs, ks, ks)
    found = bias.split_queries(xops.memory_efficient_attention(q, k, v, bias))
    torch.testing.assert_close(found, [xops.memory_efficient_attention(*x) for x in zip(qs, ks, ks, strict=True)])
    torch.testing.assert_close(bias.split_kv(k), ks)


def test_lengths_that_change_in_place_apply():
    build = xops.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens
    q, kv, bias = randn(1, 2, 2, 8), randn(2, 1, 10, 2, 8), build([1, 1], 5, [2, 3])
    compiled, graphs = compiled_once(xops.memory_efficient_attention)
    for lengths in ([2, 3], [3, 4]):
        wanted = xops.memory_efficient_attention(q, *kv, build([1, 1], 5, lengths))
        assert_same(xops.memory_efficient_attention(q, *kv, bias), wanted)
        assert_same(compiled(q, *kv, bias), wanted)
        bias.k_seqinfo.seqlen.add_(1)
    assert len(graphs) == 1


def test_dropout_a_mask_and_a_wider_output():
    q = randn(2, 9, 2, 8).bfloat16()
    out = xops.memory_efficient_attention(
        q, q, q, attnmask.Mask(causal=True, kv_len=9, device=DEVICE), output_dtype=torch.float32
    )
    assert out.dtype == torch.float32
    assert_same(out, torch.stack([one_sequence(x, x, x, right=0)[0] for x in q]))
    assert not xops.memory_efficient_attention(q, q, q, p=1.0).any()


X = torch.zeros(1, 9, 2, 4)
MISTAKES = {
    "names a kernel of xformers": lambda: xops.memory_efficient_attention(X, X, X, op=("forward", "backward")),
    "got key of shape": lambda: xops.memory_efficient_attention(X, X[0], X),
    "attn_bias must be .batch, heads, queries, keys": lambda: xops.memory_efficient_attention(X, X, X, X[0]),
    "got AttentionBias": lambda: xops.memory_efficient_attention(X, X, X, xops.AttentionBias()),
    "covers 9 queries and 13 keys, but there are 9 and 9": lambda: xops.memory_efficient_attention(
        X, X, X, blocks(xops)
    ),
    "in a batch of 1": lambda: xops.memory_efficient_attention(*[X.expand(2, -1, -1, -1)] * 3, blocks(xops, None)),
    "has 4 lengths but kv_seqlen has 1": lambda: blocks(xops, [9]),
    "needs a window": lambda: blocks(xops).make_local_attention(0),
    "must fit the kv_padding": lambda: xops.BlockDiagonalPaddedKeysMask.from_seqlens([1], 4, [5]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()
