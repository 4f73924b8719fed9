"""Every contender that a CPU can run passes the check, on every kind of mask and with every feature."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from attnmask import reference
from attnmask.bench import peers
from attnmask.bench.contenders import CONTENDERS
from attnmask.bench.workloads import FEATURES
from tests.bench.helpers import CPU, KINDS, PACKED, outcomes, statuses

EAGER = ["attnmask", "attnmask-dense", "attnmask-keywords", "attnmask-op", "attnmask-varlen", "attnmask-sdpa", "sdpa"]
FEATURED = {name: PACKED.with_feature(name) for name in FEATURES}
BIASES = {"bias", "key-bias", "t5", "alibi", "table"}
UNSUPPORTED = {
    "attnmask-dense": {"unmasked"},
    "attnmask-varlen": {"cache", "preallocated", "pi0", "swin", *BIASES},
    "attnmask-sdpa": {"softcap", "sinks"},
    "sdpa": {"softcap", "sinks"},
}


@pytest.mark.parametrize("name", KINDS | FEATURED)
def test_contenders_are_right_or_say_what_they_lack(name):
    for step, result in outcomes((KINDS | FEATURED)[name], EAGER).items():
        if step.phase != "mask":
            expected = "unsupported" if name in UNSUPPORTED.get(step.contender, ()) else "ok"
            assert (result.status if result else "ok") == expected, result


@pytest.mark.parametrize("name", ["pi0", "swin", "softcap", "sinks", "t5", "key-bias", "dropout"])
def test_plain_is_right_before_it_is_compiled(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    assert statuses((KINDS | FEATURED)[name], peers.plain) == ["ok", "ok"]


@pytest.mark.parametrize("name", KINDS)
def test_flex_mask_is_the_rules(name):
    p = KINDS[name].arena(CPU)
    b, _, i, j = torch.meshgrid(*map(torch.arange, (p.workload.batch, 1, *p.dense.shape[2:])), indexing="ij")
    assert (peers.mask_mod(p)(b, 0, i, j) == p.dense).all()


@pytest.mark.parametrize("name", sorted(BIASES))
def test_flex_score_is_softcap_then_bias(name):
    p = FEATURED[name].with_feature("softcap").arena(CPU)
    scores = torch.randn(2, 4, 64, 64)
    indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    want = 2 * (scores / 2).tanh() + p.dense_bias(p.inputs.bias)
    torch.testing.assert_close(peers.score_mod(p, p.inputs.bias)(scores, *indices), want)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flex", "plain", "attnmask-compiled"])
def test_compiled_contenders(name):
    found = statuses(FEATURED["softcap"], CONTENDERS[name])
    assert found == ["ok", "unsupported" if name == "flex" else "ok"]


def flash_rows(q, k, v, *, causal, window_size, softcap=0.0, learnable_sink=None, deterministic=False, num_splits=1):
    """FlashAttention's documented meaning, on `[batch, length, heads, head size]`."""
    window = tuple(None if bound == -1 else bound for bound in window_size)
    allowed = reference.allowed(q.shape[1], k.shape[1], causal=causal, window=window)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out, _ = reference.attention(q, k, v, allowed, softcap=softcap or None, sinks=learnable_sink)
    return out.transpose(1, 2).to(q.dtype)


def flash_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_k=None, **options):
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert seqused_k is None or seqused_k.dtype == torch.int32
    outs = []
    used = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    for queries, first, count in zip(q.split(cu_seqlens_q.diff().tolist()), cu_seqlens_k[:-1], used, strict=True):
        assert len(queries) <= max_seqlen_q and count <= max_seqlen_k
        outs.append(
            flash_rows(queries[None], k[None, first : first + count], v[None, first : first + count], **options)
        )
    return torch.cat(outs, 1)[0]


@pytest.fixture
def flash_stand_ins(monkeypatch):
    """The real kernels need a GPU. These let the offsets, gathers and keywords around them be checked without one."""

    def fa2(*arguments, window_size_left, window_size_right, seqused_k):
        *sequences, _dropout_p, causal, _debug = arguments
        return [flash_varlen(*sequences, seqused_k, causal=causal, window_size=(window_size_left, window_size_right))]

    fa3 = SimpleNamespace(flash_attn_func=flash_rows, flash_attn_varlen_func=flash_varlen)
    fa4 = {name: lambda *a, run=run, **kw: (run(*a, **kw), None) for name, run in vars(fa3).items()}
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", fa2)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", fa3)
    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", fa3)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(**fa4))


@pytest.mark.parametrize("name", [*KINDS, "softcap", "sinks"])
@pytest.mark.parametrize("peer", ["fa2", "fa3", "fa3-fwd", "fa4"])
def test_flash_peers_get_the_same_problem(peer, name, flash_stand_ins):
    w = replace((KINDS | FEATURED)[name], dtype="bf16")
    lacks = {"pi0", "swin"} | {"fa2": {"softcap", "sinks"}, "fa4": set()}.get(peer, {"sinks"})
    expected = ["unsupported"] * 2 if name in lacks else ["ok", "unsupported" if peer == "fa3-fwd" else "ok"]
    assert statuses(w, CONTENDERS[peer]) == expected[: 1 + w.train]


@pytest.mark.parametrize("can_split", [True, False])
def test_fa4_chooses_its_own_splits_where_it_can(flash_stand_ins, monkeypatch, can_split):
    asked = []

    def kernel(*arguments, num_splits=1, **options):
        assert can_split or num_splits == 1
        asked.append(num_splits)
        return flash_varlen(*arguments, **options), None

    monkeypatch.setattr(sys.modules["flash_attn.cute"], "flash_attn_varlen_func", kernel)
    assert statuses(replace(KINDS["cache"], dtype="bf16"), CONTENDERS["fa4"]) == ["ok"]
    assert set(asked) == {0 if can_split else 1}


def test_varlen_peers_run_the_unshared_batch(flash_stand_ins):
    p = replace(PACKED, batch=1, q_len=440, kv_len=440, mask=KINDS["shared-prefix"].mask, dtype="bf16").arena(CPU)
    assert p.trial(CONTENDERS["fa3"](p), "forward").call().shape[2] == 8 * (200 + 30)
    assert p.trial(CONTENDERS["attnmask"](p), "forward").call().shape[2] == 200 + 8 * 30
