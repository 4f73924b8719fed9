"""A mask made from `[B, H, 1, Lk]` fits any number of queries, in every interface, and is planned once."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from attnmask import Mask, attention, reference
from attnmask.mask import plan_for_call, planning
from tests.core.test_plan import check_plan

KEYS = torch.tensor([[1, 1, 0, 1, 0, 1, 1], [0, 0, 0, 0, 0, 0, 0], [0, 1, 1, 1, 0, 0, 0]]).bool()[:, None, None]


def tensors(q_len):
    return torch.randn(3, 2, q_len, 8, requires_grad=True), *torch.randn(2, 3, 2, 7, 8)


def assert_right(function, q_len):
    q, k, v = tensors(q_len)
    found, wanted = function(q, k, v), reference.attention(q, k, v, KEYS)[0].float()
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), q) for out in (found, wanted)))


@pytest.mark.parametrize("rules", [{}, {"causal": False, "window": None, "segment_ids": None, "repeat_batch": False}])
@pytest.mark.parametrize("q_len", [0, 1, 5])
def test_the_function_and_the_op(rules, q_len):
    mask = Mask.from_dense(KEYS, **rules)
    assert_right(lambda *qkv: attention(*qkv, mask), q_len)
    assert_right(lambda *qkv: torch.ops.attnmask.attention(*qkv, plan=mask.plan), q_len)


def test_the_repeated_plan_keeps_the_promises_of_a_plan():
    plan, _ = plan_for_call("attention", Mask.from_dense(KEYS), {}, *tensors(5)[:2])
    check_plan(Mask.from_plan(plan[:2]), KEYS)


def test_layers_share_one_plan_for_each_length():
    mask = Mask.from_dense(KEYS)
    with (
        mock.patch.object(planning, "plan_rules", side_effect=AssertionError),
        mock.patch.object(planning, "repeat_query", wraps=planning.repeat_query) as repeat,
    ):
        with torch.inference_mode():  # what it leaves behind must serve training too
            attention(*tensors(5), mask)
        for q_len in (5, 9, 5, 9):
            assert_right(lambda *qkv: attention(*qkv, mask), q_len)
    assert repeat.call_count == 2


def test_the_plan_of_one_causal_query_does_not_stretch():
    plan = Mask(causal=True, key_mask=KEYS[:, 0, 0], q_len=1).plan
    with pytest.raises(ValueError, match="covers 1 queries but q has 5"):
        torch.ops.attnmask.attention(*tensors(5), plan=plan)


def test_a_checkpoint_that_saves_some_ops_sees_the_same_ops_twice():
    mask = Mask.from_dense(KEYS)

    def contexts():
        return create_selective_checkpoint_contexts(
            lambda context, op, *args, **kwargs: (
                CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.repeat.default else CheckpointPolicy.PREFER_RECOMPUTE
            )
        )

    def layer(q, k, v):
        out = attention(q, k, v, mask).repeat(1, 1, 1, 1)
        return out * torch.ones_like(out, requires_grad=True)

    assert_right(lambda *qkv: checkpoint(layer, *qkv, use_reentrant=False, context_fn=contexts), 5)


def test_compiled_once_for_all_lengths():
    graphs = []

    def step(q, k, v, mask):
        return (attention(q, k, v, mask) + torch.ops.attnmask.attention(q, k, v, plan=mask.plan)) / 2

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for q_len in (5, 11):
        assert_right(lambda *qkv: compiled(*qkv, Mask.from_dense(KEYS)), q_len)
    assert len(graphs) == 1
