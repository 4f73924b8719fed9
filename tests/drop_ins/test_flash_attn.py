"""`attnmask.flash_attn` against FlashAttention-2's meaning, written out densely, and against the library on a GPU."""

import inspect
import itertools
import random

import pytest
import torch

from attnmask import flash_attn as ours
from attnmask import use_backend
from attnmask.flash_attn import bert_padding
from tests.drop_ins.dense import DEVICE, assert_same, compiled_once, ints, one_sequence, randn

HEADS, KV_HEADS, DIM = 4, 2, 8
OPTIONS = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
SIGNATURES = {
    "flash_attn_func": f"q k v {OPTIONS}",
    "flash_attn_kvpacked_func": f"q kv {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv {OPTIONS}",
    "flash_attn_varlen_func": f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {OPTIONS} block_table",
    "flash_attn_varlen_kvpacked_func": f"q kv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {OPTIONS}",
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table "
        "softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits return_softmax_lse"
    ),
}


def random_options(rng, batch):
    return {
        "softmax_scale": rng.choice([None, 0.2]),
        "causal": rng.random() < 0.5,
        "window_size": rng.choice([(-1, -1), (-1, -1), (3, -1), (-1, 2), [2, 4], (0, 0)]),
        "softcap": rng.choice([0.0, -1.0, 2.0]),
        "alibi_slopes": rng.choice([None, randn(HEADS).abs() / 4, randn(batch, HEADS).abs() / 4]),
    }


def by_sequence(sequences, softmax_scale, causal, window_size, softcap, alibi_slopes):
    """The outputs and the LSEs of a list of `(q, k, v)`."""
    slopes = [None] * len(sequences) if alibi_slopes is None else alibi_slopes.expand(len(sequences), -1)
    window = window_size[0], 0 if causal else window_size[1]
    options = {"scale": softmax_scale, "softcap": softcap if softcap > 0 else None}
    results = [one_sequence(*qkv, *window, slopes=s, **options) for qkv, s in zip(sequences, slopes, strict=True)]
    return zip(*results, strict=True)


def offsets(lengths):
    return ints(0, *itertools.accumulate(lengths))


@pytest.mark.parametrize("name", ours.__all__)
def test_the_order_of_arguments(name):
    parameters = inspect.signature(getattr(ours, name)).parameters.values()
    assert [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD] == SIGNATURES[name].split()


@pytest.mark.parametrize("seed", range(30))
def test_batches(seed):
    rng = random.Random(seed)
    options, q_len, kv_len = random_options(rng, 3), rng.choice([1, 5, 12]), rng.choice([1, 5, 12])
    q, kv = randn(3, q_len, HEADS, DIM, requires_grad=True), randn(3, kv_len, 2, KV_HEADS, DIM, requires_grad=True)
    out, lse, probs = ours.flash_attn_kvpacked_func(q, kv, **options, deterministic=seed % 2, return_attn_probs=True)
    outs, lses = by_sequence(list(zip(q, *kv.unbind(2), strict=True)), **options)
    assert out.is_contiguous() and lse.is_contiguous() and probs.numel() == 0
    assert_same(lse, torch.stack(lses))
    assert_same(out, torch.stack(outs), (q, kv))


def paged(rows, page_size, filled):
    """`[B, slots, ...]` as shuffled pages and their table. What is past a row's filled slots is garbage."""
    pages = rows.unflatten(1, (-1, page_size))
    table = torch.randperm(pages.shape[0] * pages.shape[1], device=DEVICE).view(pages.shape[:2])
    cache = pages.flatten(0, 1)[table.flatten().argsort()]
    unused = torch.arange(table.shape[1], device=DEVICE) * page_size >= filled[:, None]
    return cache, table.masked_fill(unused, -7).int(), table


@pytest.mark.parametrize("seed", range(40))
def test_packed_sequences(seed):
    rng = random.Random(seed)
    options, extra = random_options(rng, 4), {}
    q_lengths, kv_lengths = ([rng.choice([0, 1, 4, 9]) for _ in range(3)] + [2] for _ in "qk")
    firsts, ends = [0] * 4, kv_lengths
    if rng.random() < 0.5:
        extra["seqused_k"] = ints(*(ends := [rng.randint(0, length) for length in kv_lengths]))
    if rng.random() < 0.3:
        extra["leftpad_k"] = ints(*(firsts := [rng.randint(0, end) for end in ends]))
    q, rows = randn(sum(q_lengths), HEADS, DIM, requires_grad=True), randn(4, 9, 2, KV_HEADS, DIM, requires_grad=True)
    slot = torch.arange(9, device=DEVICE)
    used = (slot >= ints(*firsts)[:, None]) & (slot < ints(*ends)[:, None])
    kv = rows.masked_fill(~used[..., None, None, None], torch.nan)
    if seed % 3 == 0:
        kv, extra["block_table"], _ = paged(kv, 3, ints(*ends))
    else:
        kv = kv[slot < ints(*kv_lengths)[:, None]]
    out, lse, _ = ours.flash_attn_varlen_func(
        q, *kv.unbind(-3), offsets(q_lengths), offsets(kv_lengths), 9, 9, **options, return_attn_probs=True, **extra
    )
    sequences = [(x, *row[keep].unbind(1)) for x, row, keep in zip(q.split(q_lengths), rows, used, strict=True)]
    outs, lses = by_sequence(sequences, **options)
    assert_same(lse, torch.cat(lses, 1))
    assert_same(out, torch.cat(outs), (q, rows))


def test_the_stacked_forms_pass_on_every_option():
    qkv, cu, slopes = randn(1, 9, 3, HEADS, DIM), ints(0, 9), randn(HEADS)
    q, k, v = qkv.unbind(2)
    for options in ((0, 0.2, True, (3, 1), 2.0, slopes, True, True), (0.5, None, False, (2, 1))):
        calls = [
            lambda o: ours.flash_attn_func(q, k, v, *o),
            lambda o: ours.flash_attn_qkvpacked_func(qkv, *o),
            lambda o: ours.flash_attn_varlen_qkvpacked_func(qkv[0], cu, 9, *o),
            lambda o: ours.flash_attn_varlen_kvpacked_func(q[0], qkv[0, :, 1:], cu, cu, 9, 9, *o),
        ]
        results = []
        for call in calls:
            torch.manual_seed(0)
            found = call(options)
            results.append([x.flatten() for x in (found if options[0] == 0 else [found])])
            torch.testing.assert_close(results[-1], results[0])
    assert not torch.allclose(results[0][0], ours.flash_attn_func(q, k, v, 0, *options[1:]).flatten())


def rotated(x, angles, interleaved):
    """As a product of complex numbers. `x` is `[L, H, D]` and `angles` is `[L, pairs]`."""
    pairs = angles.shape[1]
    real, imaginary = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    if not interleaved:
        real, imaginary = slice(0, pairs), slice(pairs, 2 * pairs)
    turned, x = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[:, None]).exp(), x.clone()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@pytest.mark.parametrize("seed", range(60))
def test_caches(seed):
    rng = random.Random(seed)
    options, extra, q_len, new = random_options(rng, 3), {}, rng.choice([1, 3]), rng.choice([0, 1, 3, 3])
    before = [rng.randint(0, 12 - new) for _ in range(3)] if seed % 5 else [6] * 3
    firsts = [rng.randint(0, end) for end in before] if rng.random() < 0.4 else None
    layout = rng.choice(["rows", "indexed", "paged"])
    index = [0, 1, 2] if layout != "indexed" else [3, 0, 2] if new else [3, 0, 3]
    if index == [3, 0, 3]:
        before[2], firsts = before[0], None
    q, kv, rows = randn(3, q_len, HEADS, DIM), randn(2, 3, new, KV_HEADS, DIM), randn(4, 12, 2, KV_HEADS, DIM)
    for row, first, end in zip(index, firsts or [0] * 3, before, strict=True):
        rows[row, :first] = rows[row, end:] = torch.nan
    angles = randn(15, rng.choice([2, 4])) if new and rng.random() < 0.6 else None
    if angles is not None:
        extra |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": seed % 2 == 0}

    after, sequences = rows.clone(), []
    for b, (row, first, end) in enumerate(zip(index, firsts or [0] * 3, before, strict=True)):
        query, key = q[b], kv[0, b]
        if angles is not None:
            advances = options["causal"] or tuple(options["window_size"]) != (-1, -1)
            query = rotated(query, angles[end : end + (q_len if advances else 1)], seed % 2 == 0)
            key = rotated(key, angles[end : end + new], seed % 2 == 0)
        after[row, end : end + new] = torch.stack([key, kv[1, b]], 1)
        sequences.append((query, *after[row, first : end + new].unbind(1)))
    outs, lses = by_sequence(sequences, **options)

    cache = rows
    if layout == "paged":
        cache, extra["block_table"], table = paged(rows[:3], rng.choice([1, 4, 12]), ints(*before) + new)
    elif layout == "indexed":
        extra["cache_batch_idx"] = ints(*index)
    extra |= {"cache_seqlens": ints(*before) if seed % 5 else 6, "cache_leftpad": firsts and ints(*firsts)}
    out, lse = ours.flash_attn_with_kvcache(
        q, *cache.unbind(2), *(kv if new else ()), **options, **extra, return_softmax_lse=True
    )
    assert_same(out, torch.stack(outs))
    assert_same(lse, torch.stack(lses))
    found, wanted = (cache[table].flatten(1, 2), after[:3]) if layout == "paged" else (cache, after)
    torch.testing.assert_close(found, wanted, equal_nan=True)


@pytest.mark.parametrize("extra", [{}, {"cache_batch_idx": [0, 1]}, {"block_table": [[0], [1]]}])
def test_a_cache_with_no_lengths_is_full(extra):
    q, (k, v), slopes = randn(2, 3, HEADS, DIM), randn(2, 2, 7, KV_HEADS, DIM), randn(HEADS)
    extra = {name: ints(*values) for name, values in extra.items()}
    found = ours.flash_attn_with_kvcache(q, k, v, causal=True, alibi_slopes=slopes, **extra)
    assert_same(found, ours.flash_attn_func(q, k, v, causal=True, alibi_slopes=slopes))


@pytest.mark.parametrize("test", [test_packed_sequences, test_caches])
def test_alibi_by_sequence_on_the_triton_kernels(triton_backend, test):
    seeds = (seed for seed in itertools.count() if random_options(random.Random(seed), 4)["alibi_slopes"] is not None)
    with use_backend("triton"):
        for seed in itertools.islice(seeds, 3):
            test(seed)


def test_a_decoding_step_compiles_once():
    angles, slopes = randn(16, 4), randn(HEADS)
    rotary = angles.cos(), angles.sin()

    def step(q, cache, kv, lengths, table):
        options = {"block_table": table, "causal": True, "alibi_slopes": slopes}
        return ours.flash_attn_with_kvcache(q, cache[0], cache[1], kv[0], kv[1], *rotary, lengths, **options)

    compiled, graphs = compiled_once(step)
    caches = randn(2, 21, 5, KV_HEADS, DIM).repeat(2, 1, 1, 1, 1).split(2)
    caches = [cache.clone() for cache in caches]
    for batch in (6, 7):
        q, kv = randn(batch, 1, HEADS, DIM), randn(2, batch, 1, KV_HEADS, DIM)
        where = ints(*range(batch, 2 * batch)), ints(*range(3 * batch)).view(batch, 3).clone()
        assert_same(compiled(q, caches[0], kv, *where), step(q, caches[1], kv, *where))
        assert_same(*caches)
    assert len(graphs) == 1


def test_training_compiles_once():
    def step(qkv, cu, slopes):
        options = {"causal": True, "alibi_slopes": slopes, "deterministic": True}
        packed = ours.flash_attn_varlen_qkvpacked_func(qkv, cu, 99, window_size=(5, -1), **options)
        return packed + ours.flash_attn_qkvpacked_func(qkv[None], **options)[0]

    compiled, graphs = compiled_once(step)
    for lengths in ([5, 9, 1, 2], [1, 2, 3, 4, 5, 6]):
        args = randn(sum(lengths), 3, HEADS, DIM, requires_grad=True), offsets(lengths), randn(HEADS)
        assert_same(compiled(*args), step(*args), args[:1])
    assert len(graphs) == 1


def test_padding_is_taken_out_and_put_back():
    x, used = randn(2, 5, 3, requires_grad=True), ints([0, 1, 1, 0, 0], [1, 1, 1, 1, 0])
    tokens, indices, cu_seqlens, longest, lengths = bert_padding.unpad_input(x, used, ints([0, 0, 0, 1, 0], [0] * 5))
    assert (indices.tolist(), longest) == ([1, 2, 3, 5, 6, 7, 8], 4)
    torch.testing.assert_close((cu_seqlens, lengths), (ints(0, 3, 7), ints(2, 4)))
    tokens, indices, *_ = bert_padding.unpad_input(x, used)
    assert_same(bert_padding.pad_input(tokens, indices, 2, 5), x * used[..., None], (x,))


Q, CACHE, CU = torch.zeros(2, 1, 2, 4), torch.zeros(2, 6, 2, 4), torch.tensor([0, 6])
TABLE = torch.tensor([[0], [2]])


def with_cache(*args, **kwargs):
    return lambda: ours.flash_attn_with_kvcache(Q, CACHE, CACHE, *args, **kwargs)


MISTAKES = {
    "q must be .batch, length, heads, head size.": lambda: ours.flash_attn_func(Q[0], Q, Q),
    r"qkv must be .batch, length, 3, heads": lambda: ours.flash_attn_qkvpacked_func(Q[None]),
    "window_size must be": lambda: ours.flash_attn_func(Q, Q, Q, window_size=3),
    r"alibi_slopes must be \[2\] or \[2, 2\]": lambda: ours.flash_attn_func(Q, Q, Q, alibi_slopes=torch.ones(3)),
    "return_attn_probs with dropout_p": lambda: ours.flash_attn_func(Q, Q, Q, 0.1, return_attn_probs=True),
    "seqused_k must lie": lambda: ours.flash_attn_varlen_func(*[CACHE[0]] * 3, CU, CU, 6, 6, seqused_k=CU[1:] + 1),
    "cache_seqlens, which says where": with_cache(Q, Q),
    "cache_seqlens must be 0 or more": with_cache(Q + 1, Q, cache_seqlens=-TABLE[:, 0] // 2),
    r"cache_seqlens must be \[2\]": with_cache(cache_seqlens=CU[:1]),
    "its capacity in the cache": with_cache(Q + 1, Q, cache_seqlens=CU),
    "Got 7 for 6 slots": with_cache(Q + 1, Q, cache_seqlens=6),
    "block_table points outside": with_cache(Q + 1, Q, cache_seqlens=1, block_table=TABLE),
    "cache_batch_idx points outside": with_cache(Q + 1, Q, cache_seqlens=1, cache_batch_idx=-TABLE[:, 0]),
    "exclude each other": with_cache(block_table=TABLE, cache_batch_idx=CU),
    "rotary_cos and rotary_sin need k and v": with_cache(rotary_cos=Q[0, 0, :, :2], rotary_sin=Q[0, 0, :, :2]),
    "end before the new tokens": with_cache(Q + 1, Q, Q[0, 0, :, :2], Q[0, 0, :, :2], 2),
    "k is torch.float64 but its cache": with_cache(Q.double(), Q, cache_seqlens=0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_leaves_the_cache_alone(message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        MISTAKES[message]()
    assert not CACHE.any()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(20))
def test_against_the_library(seed):
    theirs = pytest.importorskip("flash_attn.flash_attn_interface")
    options = random_options(random.Random(seed), 2) | {"softcap": 0.0}
    q, (k, v), angles = randn(2, 5, HEADS, 32).half(), randn(2, 2, 256, KV_HEADS, 32).half(), randn(256, 8)
    new = *randn(2, 2, 5, KV_HEADS, 32).half(), angles.cos().half(), angles.sin().half(), ints(100, 17)
    for call in (
        lambda library: library.flash_attn_func(q, k, v, **options),
        lambda library: library.flash_attn_with_kvcache(q, k.clone(), v.clone(), *new, ints(1, 0), **options),
    ):
        torch.testing.assert_close(call(ours), call(theirs), atol=4e-3, rtol=4e-3)
