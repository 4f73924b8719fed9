"""Both planners keep every promise that `attnmask.core.plan` makes to the kernels."""

import pytest
import torch

from attnmask import Mask, position_ids, reference, use_backend
from attnmask.core.plan import ALT, CELL_ALL, CELL_ANY, DEAD, HI, LO, SOLID, TAG, WORD
from tests.cases import on_device, random_ids, random_pairs, random_rules, random_sizes, seeds
from tests.watch import poisoned_allocations


@pytest.fixture(params=["torch", pytest.param("triton", marks=pytest.mark.triton)])
def device(request):
    """A device on which masks are planned by that planner."""
    with poisoned_allocations(), use_backend(request.param):
        yield request.getfixturevalue("triton_backend").device if request.param == "triton" else torch.device("cpu")


def check_plan(mask, pairs):
    queries, keys, *dense = on_device(mask.plan, "cpu")
    assert (mask.to_dense().cpu() == pairs).all()
    pairs = pairs.expand(mask.shape)
    for own, other, partners, bits in zip((queries, keys), (keys, queries), (pairs, pairs.mT), dense or [None] * 2):  # noqa: B905
        index, live = torch.arange(other.shape[3]), partners.any(3)
        within = (own[:, :, LO, :, None] <= index) & (index < own[:, :, HI, :, None])
        assert torch.equal(own[:, :, HI] > own[:, :, LO], live)
        assert not own[:, :, LO][~live].any() and not own[:, :, HI][~live].any()
        assert own[:, :, LO].min() >= 0 and own[:, :, HI].max() <= len(index)
        if own.shape[2] <= TAG:
            assert torch.equal(within, partners)
            continue
        assert torch.equal(own[:, :, TAG] == DEAD, ~live) and (own[:, :, TAG] >= DEAD).all()
        assert ((within == partners).all(3) | (own[:, :, SOLID] == 0)).all()
        assert own[:, :, SOLID][~live].all()
        match = own[:, :, TAG, :, None] == other[:, :, TAG, None]
        if own.shape[2] > ALT:
            match |= own[:, :, ALT, :, None] == other[:, :, ALT, None]
        if bits is not None:
            unpacked = (bits[..., None] >> torch.arange(WORD) & 1).flatten(3).bool()
            assert torch.equal(unpacked, torch.nn.functional.pad(partners, (0, -len(index) % WORD)))
            assert torch.equal((within == partners).all(3), own[:, :, SOLID] == 1)
            match &= partners
        assert torch.equal(within & match, partners)
    if dense:
        padded = torch.nn.functional.pad(pairs, (0, -pairs.shape[3] % WORD, 0, -pairs.shape[2] % WORD))
        cells = padded.unflatten(3, (-1, WORD)).unflatten(2, (-1, WORD))
        assert torch.equal(dense[2].long(), cells.any((3, 5)) * CELL_ANY + cells.all((3, 5)) * CELL_ALL)


@pytest.mark.parametrize("seed", seeds(100))
def test_random_rules(device, seed):
    rng, batch, q_len, kv_len = random_sizes(seed)
    rules = random_rules(rng, batch, q_len, kv_len)
    mask = Mask(q_len=q_len, kv_len=kv_len, device=device, **on_device(rules, device))
    check_plan(mask, reference.allowed(q_len, kv_len, **rules))


@pytest.mark.parametrize("seed", seeds(24))
def test_random_dense_masks(device, seed):
    rng, batch, q_len, kv_len = random_sizes(seed)
    rules = random_rules(rng, batch, q_len, kv_len) if seed % 2 else {}
    pairs = random_pairs(rng, batch, 2, q_len, kv_len)
    mask = Mask.from_dense(pairs.to(device), q_len=q_len, **on_device(rules, device))
    check_plan(mask, pairs & reference.allowed(q_len, kv_len, **rules))


@pytest.mark.parametrize("seed", seeds(20))
def test_random_offsets(device, seed):
    rng, count, _, _ = random_sizes(seed)
    lengths = torch.tensor([[rng.choice([0, 1, 9, 70]) for _ in range(2 * count)] for _ in "qk"])
    offsets = torch.nn.functional.pad(lengths.cumsum(1), (1, 0)) + rng.choice([0, 3])
    q_len, kv_len = (offsets[:, -1] + rng.choice([1, 2])).tolist()
    rules = {"causal": rng.random() < 0.5, "window": rng.choice([None, (4, None), (0, 20)])}
    pairs = torch.zeros(q_len, kv_len, dtype=torch.bool)
    for (i, j), (rows, columns) in zip(offsets.T.tolist(), lengths.T.tolist(), strict=False):
        pairs[i : i + rows, j : j + columns] = reference.allowed(rows, columns, **rules)
    offsets = offsets.to(device, rng.choice([torch.int32, torch.int64]))
    check_plan(Mask.from_cu_seqlens(*offsets, q_len, kv_len, **rules), pairs)


def test_packed_documents_are_solid(device):
    ids = torch.tensor([[1, 1, 1, 0, 0, 2, 2, 2, 2, 2, 3, 3, 3, 3]], device=device)
    for tokens in Mask(segment_ids=ids, pad_id=0, causal=True).plan:
        assert tokens[:, :, SOLID].all()


def test_a_window_inside_a_wide_hole(device):
    rules = {"key_mask": (torch.arange(700)[None] - 350).abs() > 200, "window": (150, 20)}
    check_plan(Mask(**on_device(rules, device)), reference.allowed(700, 700, **rules))


def test_a_branch_whose_window_holds_only_other_branches_queries(device):
    branch_ids = torch.tensor([[1, 2, 1, 2, 2, 2, 2, 2, 1, 2, 1, 0]])
    rules = {"branch_ids": branch_ids, "key_mask": torch.arange(12)[None] != 4, "causal": True, "window": (2, 0)}
    rules |= {"segment_ids": branch_ids * 0, "q_segment_ids": torch.tensor([[0, 0, 5, 0, 5, 5, 0, 0, 5, 0, 0, 0]])}
    check_plan(Mask(**on_device(rules, device)), reference.allowed(12, 12, **rules))


def test_extreme_ids_and_offsets(device):
    ids = torch.tensor([[-(2**63), 2**63 - 1, 0, 2**32, -(2**63), 2**63 - 1, 2**32, -1]] * 3)
    rules = {"segment_ids": ids, "pad_id": 2**63 - 1, "q_offset": torch.tensor([0, 2**40, -(2**40)])}
    check_plan(Mask(**on_device(rules, device), window=(10**30, 10**30)), reference.allowed(8, 8, **rules))


def test_rules_of_any_stride_and_repeating_batches(device):
    ids, hidden = torch.randint(3, (40, 2, 2)).to(device)[:, :, 1].T, (torch.rand(3, 40) < 0.8).to(device)
    starts = torch.tensor([0.0, 0.5] * 20, device=device).expand(6, -1)
    mask = Mask(segment_ids=ids, key_mask=hidden, block_starts=starts, repeat_batch=True)
    rules = {"segment_ids": ids.repeat(3, 1), "key_mask": hidden.repeat(2, 1), "block_starts": starts}
    check_plan(mask, reference.allowed(40, 40, **on_device(rules, "cpu")))


def test_from_function_in_chunks(device, monkeypatch):
    monkeypatch.setattr("attnmask.mask.planning.PAIRS_PER_CHUNK", 1)
    ids = torch.randint(2, (2, 75), device=device)
    mask = Mask.from_function(
        lambda b, h, i, j: (ids[b][i] == ids[b][j]) & (i - j > h), 2, 2, 75, 75, device, window=(40, 0)
    )
    i, ids = torch.arange(75), ids.cpu()
    behind = i[:, None] - i
    check_plan(mask, (ids[:, :, None] == ids[:, None])[:, None] & (behind > i[:2, None, None]) & (behind <= 40))


def test_from_position_ids():
    positions = torch.tensor([[0, 1, 2, 0, 1, 5, 6, 6], [3, 4, 5, 6, 7, 8, 0, 1]])
    ids = torch.tensor([[0, 0, 0, 1, 1, 2, 2, 3], [0, 0, 0, 0, 0, 0, 1, 1]])
    check_plan(Mask.from_position_ids(positions), reference.allowed(8, 8, segment_ids=ids, causal=True))
    check_plan(Mask.from_position_ids(positions, causal=False), reference.allowed(8, 8, segment_ids=ids))


@pytest.mark.parametrize("seed", seeds(10))
def test_position_ids_count_the_earlier_tokens_seen(seed):
    rng, batch, _, length = random_sizes(seed)
    rules = {"segment_ids": random_ids(rng, batch, length), "branch_ids": random_ids(rng, 1, length), "pad_id": 1}
    rules = [rules, {"branch_ids": rules["branch_ids"]}, {"segment_ids": rules["segment_ids"]}][seed % 3]
    seen = reference.allowed(length, length, causal=True, **rules).sum(3)[:, 0]
    assert torch.equal(position_ids(**rules), (seen - 1).clamp_min(0))


def test_a_key_mask_stays_linear():
    mask = Mask.from_dense(torch.rand(2, 1, 1, 50_000) < 0.5, q_len=50_000)
    assert sum(tensor.numel() for tensor in mask.plan) <= 2 * 2 * 4 * 50_000


@pytest.mark.parametrize("kind", ["documents", "distinct", "alternating"])
def test_a_million_tokens(kind):
    token = torch.arange(10**6, device="cuda" if torch.cuda.is_available() else "cpu")
    ids, first = {
        "documents": (token // 100, token // 100 * 100),
        "distinct": (token * -(2**33), token),
        "alternating": (token % 2, token % 2),
    }[kind]
    queries, _ = Mask(segment_ids=ids[None], causal=True).plan
    assert torch.equal(queries[0, 0, LO], first.int()) and torch.equal(queries[0, 0, HI], token.int() + 1)


def test_a_mask_keeps_no_tie_to_its_inputs():
    ids = torch.tensor([[1, 1, 2]])
    with torch.inference_mode():
        masks = [Mask(segment_ids=ids), Mask.from_dense((ids == ids.T)[None, None])]
    before = ids == ids.T
    ids.zero_()
    for mask in masks:
        assert torch.equal(mask.to_dense()[0, 0], before)
        assert not any(tensor.is_inference() for tensor in mask.plan)
