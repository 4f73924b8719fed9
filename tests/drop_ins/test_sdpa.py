"""The SDPA drop-in with nested tensors, large heads and a `Mask`."""

import pytest
import torch
from torch.nn import functional

from attnmask import Mask, explain, reference, scaled_dot_product_attention
from tests.drop_ins.dense import DEVICE, assert_same, compiled_once, ints, one_sequence, randn


def jagged(values, offsets, lengths=None):
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths).transpose(1, 2)


def wanted_for(queries, keys, is_causal):
    window = (-1, 0, True) if is_causal else ()
    return torch.cat([one_sequence(q, k, -k, *window)[0] for q, k in zip(queries, keys, strict=True)])


def tokens_of(nested):
    return torch.cat([part.transpose(0, 1) for part in nested.unbind()])


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("cross", [False, True])
def test_jagged(is_causal, cross):
    cu_q = ints(0, 3, 3, 9, 11)
    cu_k = ints(0, 5, 7, 11, 11) if cross else cu_q
    q, k = randn(11, 4, 8, requires_grad=True), randn(11, 2, 8, requires_grad=True)
    query = jagged(q, cu_q)
    out = scaled_dot_product_attention(query, jagged(k, cu_k), jagged(-k, cu_k), is_causal=is_causal, enable_gqa=True)
    assert out.shape == query.shape and out.transpose(1, 2).is_contiguous()
    wanted = wanted_for(q.split(cu_q.diff().tolist()), k.split(cu_k.diff().tolist()), is_causal)
    assert_same((out + 0 * query).transpose(1, 2).values(), wanted, (q, k))


@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_with_holes_that_hold_nan(is_causal):
    x, offsets, lengths = randn(12, 2, 8, requires_grad=True), ints(1, 6, 10), ints(3, 4)
    holes = torch.isin(torch.arange(12, device=DEVICE), ints(0, 4, 5, 10, 11))[:, None, None]
    q, v = (jagged(y.masked_fill(holes, torch.nan), offsets, lengths) for y in (x, -x))
    out = scaled_dot_product_attention(q, q, v, is_causal=is_causal)
    assert out.shape == q.shape
    assert_same(out.transpose(1, 2).values()[~holes.flatten()], wanted_for(*[(x[1:4], x[6:10])] * 2, is_causal), (x,))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.parametrize("is_causal", [False, True])
def test_nested_with_no_heads(layout, is_causal):
    queries, keys = [randn(3, 8), randn(5, 8)], [randn(4, 8), randn(2, 8)]
    q, k = (torch.nested.nested_tensor(parts, layout=layout) for parts in (queries, keys))
    out = scaled_dot_product_attention(q, k, -k, is_causal=is_causal)
    wanted = wanted_for([x[:, None] for x in queries], [x[:, None] for x in keys], is_causal)
    assert out.layout == layout
    assert_same(torch.cat(out.unbind()), wanted[:, 0])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_strided_nested_tensors_as_in_torch():
    q, k = (torch.nested.nested_tensor([randn(2, n, 8) for n in lengths]) for lengths in ((3, 5), (4, 2)))
    found, wanted = (sdpa(q, k, k) for sdpa in (scaled_dot_product_attention, functional.scaled_dot_product_attention))
    assert_same(tokens_of(found), tokens_of(wanted))


def test_jagged_compiles_once():
    def step(x):
        x = x.transpose(1, 2)
        return scaled_dot_product_attention(x, x, x, is_causal=True).transpose(1, 2).values()

    compiled, graphs = compiled_once(step)
    for offsets in (ints(0, 3, 4, 9), ints(0, 1, 6, 11, 13)):
        values = randn(offsets[-1], 2, 8, requires_grad=True)
        found, wanted = (f(torch.nested.nested_tensor_from_jagged(values, offsets)) for f in (compiled, step))
        assert_same(found, wanted, (values,))
    assert len(graphs) == 1


def test_nested_mistakes():
    q, dense = jagged(randn(5, 2, 8), ints(0, 2, 5)), randn(2, 2, 3, 8)
    for message, args in {
        "key is not": (q, dense, dense),
        "take no attn_mask": (q, q, q, dense > 0),
        r"pass .transpose\(1, 2\)": [q.transpose(1, 2)] * 3,
        "the same lengths": (q, q, jagged(randn(5, 2, 8), ints(0, 3, 5))),
    }.items():
        with pytest.raises(ValueError, match=message):
            scaled_dot_product_attention(*args)


@pytest.mark.parametrize("dims", [(1024, 1024), (640, 8), (8, 513)])
@pytest.mark.parametrize("masked", [False, True])
def test_heads_over_512(dims, masked):
    q, k, v = (randn(2, 1, 20, dim, requires_grad=True) for dim in (dims[0], *dims))
    mask = randn(20, 20) > 0 if masked else None
    assert_same(scaled_dot_product_attention(q, k, v, mask), reference.attention(q, k, v, mask)[0], (q, k, v))
    assert explain(q, k, v)["backward"].backend == "torch"


def test_the_triton_kernels_leave_heads_over_512_to_torch(triton_backend):
    with pytest.raises(RuntimeError, match="only the torch backend takes heads over 512"):
        triton_backend.attention(*triton_backend.qkv(1, 1, 1, 4, 4, 8, 520))


@pytest.mark.parametrize("sdpa", [scaled_dot_product_attention, functional.scaled_dot_product_attention])
@pytest.mark.parametrize("leading", [(2, 3), (4, 2, 3)])
def test_a_mask_means_what_its_dense_form_does(sdpa, leading):
    q = randn(*leading, 6, 8, requires_grad=True)
    mask = Mask(segment_ids=ints([1, 1, 2, 2, 2, 3], [1, 1, 1, 1, 2, 2]), causal=True)
    wanted = functional.scaled_dot_product_attention(*[q.double()] * 3, mask.to_dense(), scale=0.2)
    assert_same(sdpa(q, q, q, attn_mask=mask, scale=0.2), wanted, (q,))
    with pytest.raises(ValueError, match="is_causal cannot be added"):
        sdpa(q, q, q, mask, is_causal=True)


def test_a_mask_in_torchs_own_function_compiles():
    def step(q, mask):
        return functional.scaled_dot_product_attention(q, q, q, attn_mask=mask)

    compiled, graphs = compiled_once(step)
    for length in (6, 11):
        args = randn(2, 3, length, 8), Mask(window=(2, 0), kv_len=length, device=DEVICE)
        assert_same(compiled(*args), step(*args))
    assert len(graphs) == 1


def test_no_other_function_of_torch_takes_a_mask():
    with pytest.raises(TypeError, match="Mask"):
        torch.where(Mask(causal=True, kv_len=2), torch.ones(2), 0)


def test_a_scale_in_a_tensor_as_in_torch():
    q, scale = randn(2, 3, 5, 4), torch.tensor(0.3)
    wanted = functional.scaled_dot_product_attention(q, q, q, scale=scale)
    assert_same(scaled_dot_product_attention(q, q, q, scale=scale), wanted)
