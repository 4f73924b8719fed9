"""What each rank is given to do. These need no process group."""

import pytest
import torch

import attnmask
from attnmask.core.plan import ALT, DEAD, HI, LO, SOLID, TAG
from attnmask.distributed.operands import plan_for_queries
from attnmask.distributed.strategies import Deal
from tests.cases import random_pairs, random_rules, random_sizes


def assert_describes(tokens, others, pairs):
    """The tokens' fields keep the plan's promises about `pairs`, which are `[..., tokens, others]`."""
    own, at = tokens[..., None], torch.arange(others.shape[3])
    inside, live = (own[:, :, LO] <= at) & (at < own[:, :, HI]), pairs.any(3)
    assert torch.equal(tokens[:, :, HI] != 0, live) and not tokens[:, :, LO][~live].any()
    assert torch.equal(tokens[:, :, TAG] != DEAD, live)
    assert not (pairs & ~inside).any()
    assert not (own[:, :, SOLID].bool() & inside & ~pairs).any()
    match = own[:, :, TAG] == others[:, :, TAG, None]
    return inside & (match | (own[:, :, ALT] == others[:, :, ALT, None]) if tokens.shape[2] > ALT else match)


def test_a_plan_cut_to_some_queries_is_a_plan():
    for seed in range(300):
        rng, batch, q_len, kv_len = random_sizes(seed)
        rules = random_rules(rng, batch, q_len, kv_len) | {"q_len": q_len, "kv_len": kv_len}
        dense = random_pairs(rng, batch, 2, q_len, kv_len) if seed % 4 == 0 else None
        mask = attnmask.Mask(**rules) if dense is None else attnmask.Mask.from_dense(dense, **rules)
        rows = (torch.rand(q_len) < rng.choice([0, 0.1, 0.5, 1])).nonzero()[:, 0]
        plan, pairs = plan_for_queries(mask._plan, rows), mask.to_dense()[:, :, rows]
        assert torch.equal(attnmask.Mask._from_plan(plan).to_dense(), pairs), seed
        by_query = assert_describes(plan.queries, plan.keys, pairs)
        by_key = assert_describes(plan.keys, plan.queries, pairs.mT)
        assert plan.query_bits is not None or (torch.equal(by_query, pairs) and torch.equal(by_key, pairs.mT)), seed


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_counts_match_the_owners(ranks):
    for length in (0, 1, 5, 97, 1000, 20_001):
        deal = Deal(length, ranks)
        first, last = sorted(torch.randint(length + 1, (2,)).tolist())
        counted = deal.owners("cpu")[first:last].bincount(minlength=ranks).tolist()
        assert [deal.count(rank, first, last) for rank in range(ranks)] == counted


@pytest.mark.parametrize(
    ("ranks", "documents", "excess"),
    [
        (3, [1000], 0.02),
        (8, [131_072], 0.001),
        (8, [100_003], 0.01),
        (64, [1_000_003], 0.01),
        (8, [90_000, 3_000, 30_000, 500, 7_572], 0.03),
    ],
)
def test_causal_work_is_balanced(ranks, documents, excess):
    pairs = torch.cat([torch.arange(1.0, length + 1, dtype=torch.float64) for length in documents])
    work = Deal(len(pairs), ranks).owners("cpu").bincount(pairs)
    assert work.max() <= (1 + excess) * work.mean()
