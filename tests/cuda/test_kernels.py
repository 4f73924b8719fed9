"""Every kernel and schedule against the reference: on a real or a simulated Hopper GPU."""

import random

import pytest
import torch

from attnmask import Mask
from attnmask.backends.cuda import heuristics
from attnmask.backends.cuda.heuristics import SHORT_SPAN
from attnmask.core import dispatch
from attnmask.core.plan import HI, LO
from tests.cases import random_pairs, random_rules
from tests.core.compare import check
from tests.cuda.schedules import KINDS, use_gpu, use_tilings, watch_launches, watch_scratch

WIDTHS = [(64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256)]
LENGTHS = [1, 5, 31, 63, 64, 65, 127, 129, 160, 193, 321, 400]  # around the edges of parts, tiles and steps


def documents(*lengths):
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", WIDTHS, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_compiled_kernel(backend, monkeypatch, kind, width, dtype):
    use_tilings(monkeypatch, kind)
    ids = documents(SHORT_SPAN + 60, 30, 9, 40)
    check(
        backend, *backend.qkv(1, 1, 1, ids.numel(), ids.numel(), *width, dtype), segment_ids=ids, pad_id=1, causal=True
    )


@pytest.mark.parametrize("seed", range(120))
def test_random_calls(backend, monkeypatch, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    use_tilings(monkeypatch, rng.choice(KINDS), splits=rng.choice([1, 1, 1, 2, 5]))
    monkeypatch.setattr(heuristics, "SHORT_SPAN", rng.choice([0, 10, 70, SHORT_SPAN]))
    batch, kv_heads, group = rng.choice([1, 2]), rng.choice([1, 2]), rng.choice([1, 1, 2, 3])
    kv_len = rng.choice(LENGTHS)
    q_len = rng.choice([kv_len, rng.choice(LENGTHS)])
    width = rng.choice([*WIDTHS, (8, 8), (40, 64), (72, 72), (96, 16), (24, 136)])
    qkv = backend.qkv(batch, kv_heads * group, kv_heads, q_len, kv_len, *width, rng.choice(backend.dtypes))
    options = {
        "softcap": rng.choice([None, None, 1.5]),
        "scale": rng.choice([None, None, None, 0.05, -0.1, 0.0]),
        "sinks": rng.choice([None, None, 3 * torch.randn(kv_heads * group)]),
        "wanted": rng.choice([None, None, None, None, "q", "k", "qv"]),
    }
    rules = random_rules(rng, batch, q_len, kv_len) if rng.random() < 0.8 else {}
    if rng.random() < 0.25:
        rules["mask"] = random_pairs(rng, batch, kv_heads if group == 1 else 1, q_len, kv_len)
    check(backend, *qkv, **rules, **options)


@pytest.mark.parametrize("group", [3, 6, 7, 48, 64, 71, 128])
@pytest.mark.parametrize("q_len", [1, 23])
def test_any_number_of_heads_shares_a_key_head(backend, group, q_len):
    qkv = backend.qkv(1, 2 * group, 2, q_len, 50, 16)
    check(backend, *qkv, key_mask=torch.arange(50)[None] > 6, causal=True, sinks=torch.randn(2 * group))


def test_a_mask_that_repeats_over_the_batch(backend):
    check(
        backend, *backend.qkv(6, 2, 1, 49, 49, 32), segment_ids=torch.randint(3, (3, 49)), pad_id=0, repeat_batch=True
    )


def test_a_forward_pass_takes_a_mask_per_query_head(backend):
    check(backend, *backend.qkv(2, 6, 2, 70, 90, 32), mask=torch.rand(2, 6, 70, 90) < 0.1, wanted=())


@pytest.mark.parametrize("document", [40, 2100])
def test_the_device_chooses_between_two_tilings(backend, monkeypatch, document):
    launches = watch_launches(monkeypatch)
    ids = torch.arange(2200)[None] // document
    check(backend, *backend.qkv(1, 1, 1, 2200, 2200, 16), segment_ids=ids, causal=True)
    assert len(launches["forward"]) == len(launches["backward_dkdv"]) == 2
    assert launches["forward"][1].sorted_tiles


def test_few_queries_split_a_long_cache(backend, monkeypatch):
    use_gpu(monkeypatch, sms=16)
    launches = watch_launches(monkeypatch)
    rules = {"kv_lengths": torch.tensor([1500, 0, 70]), "causal": True}
    check(backend, *backend.qkv(3, 4, 1, 2, 1600, 128), sinks=torch.randn(4), wanted=(), **rules)
    assert launches["forward"][0].splits > 4


def test_few_keys_split_their_queries(backend, monkeypatch):
    use_gpu(monkeypatch, sms=16)
    launches, scratch = watch_launches(monkeypatch), watch_scratch(monkeypatch)
    q, k, v = backend.qkv(1, 4, 1, 400, 100, 256)
    check(backend, q, k, v, key_mask=torch.arange(100)[None] < 77)
    assert launches["backward_dkdv"][0].splits > 1
    assert sum(x.numel() for x in scratch) <= q.numel()


def test_only_long_intervals_touch_the_dq_buffer(backend, monkeypatch):
    scratch = watch_scratch(monkeypatch)
    ids = documents(100, 200, SHORT_SPAN + 50, 250)
    check(backend, *backend.qkv(1, 2, 2, ids.numel(), ids.numel(), 16), segment_ids=ids, causal=True)
    (buffer,) = scratch  # allocated full of NaN
    written = buffer.isfinite().all(3)[0, 0].nonzero().flatten().tolist()
    assert written == list(range(300 + SHORT_SPAN, 350 + SHORT_SPAN))


def test_deterministic_mode_has_no_dq_buffer(backend, monkeypatch):
    scratch = watch_scratch(monkeypatch)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    qkv = backend.qkv(1, 2, 2, 600, 600, 16)
    first, second = (torch.manual_seed(0) and check(backend, *qkv) for _ in range(2))
    assert not scratch
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_one_visible_key_gives_exact_zeros(backend):
    found = check(backend, *backend.qkv(1, 2, 1, 70, 70, 64), window=(0, 0), loss_on=["out"])
    assert not found["q"].any() and not found["k"].any()


def test_scores_of_a_billion(backend):
    q, k, v = backend.qkv(1, 1, 1, 70, 150, 16)
    q, k = q.sign() * 2**13, k.sign() * 2**14  # exact scores, of which several tie for the top
    check(backend, q.bfloat16(), k.bfloat16(), v.bfloat16(), wanted="v", loss_on=["out"])


@pytest.mark.parametrize("other_pass", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}, {"scale": -0.2}], ids=str)
def test_either_pass_pairs_with_tritons(backend, monkeypatch, other_pass, options):
    def choose(call, backward):
        return dispatch.Choice("triton" if backward == other_pass else "cuda", "")

    monkeypatch.setattr(dispatch, "choose", choose)
    rules = {"segment_ids": documents(20, 5, 15), "pad_id": 1, "causal": True}
    check(backend, *backend.qkv(1, 2, 1, 40, 40, 16), sinks=torch.randn(2), **rules, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_corrupt_plan_reads_nothing_outside_the_tensors(backend, monkeypatch, kind):
    use_tilings(monkeypatch, kind)
    plan = [x.to(backend.device) for x in Mask(segment_ids=documents(70)).plan]
    for records in plan:
        records[:, :, LO], records[:, :, HI] = -(2**30), 2**30
    qkv = [x.requires_grad_() for x in backend.qkv(1, 1, 1, 70, 70, 16)]
    results = [backend.attention(*qkv, *mask) for mask in ([Mask.from_plan(plan)], [])]
    torch.testing.assert_close(*[(out, *torch.autograd.grad(out.sum(), qkv)) for out in results])
