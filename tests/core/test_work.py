"""Work and memory follow the allowed pairs. These count operations; time belongs to the benchmark."""

from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from attnmask import RelativeBias, attention


@pytest.fixture
def steps(triton_backend):
    """Runs a forward and backward pass, and counts the plain and the tested steps of each kernel."""
    if not triton_backend.interpreted:
        pytest.skip("counts steps in the interpreter")
    from attnmask.triton_kernels import walk

    def count(q_len, kv_len, wanted="qkv", **options):
        counts, sweep = {}, walk.sweep

        def counting(*args):
            course, tested, config = args[-3:]
            if blocks := course.blocks.handle.data.item():
                key = "by key" if config.BY_KEY else "by query", "tested" if tested else "plain"
                counts[key] = counts.get(key, 0) + blocks * config.BLOCK_M * config.BLOCK_N / 64**2
            return sweep(*args)

        qkv = triton_backend.qkv(1, 1, 1, q_len, kv_len, 16)
        qkv = [x.requires_grad_(name in wanted) for name, x in zip("qkv", qkv, strict=True)]
        with mock.patch.object(walk, "sweep", counting):
            out = triton_backend.attention(*qkv, **options)
            if wanted:
                out.sum().backward()
        return counts

    return count


def test_documents_take_only_their_own_steps_as_rules_or_dense(steps):
    ids = torch.arange(256)[None] // 64
    want = {("by query", "plain"): 2 * 4, ("by key", "plain"): 4}
    assert steps(256, 256, segment_ids=ids) == want
    assert steps(256, 256, mask=(ids == ids.T)[None, None]) == want


@pytest.mark.parametrize("dense", [False, True])
def test_a_hole_is_skipped_and_only_its_edge_is_tested(steps, dense):
    visible = (torch.arange(640) < 100) | (torch.arange(640) >= 512)
    options = {"mask": visible.repeat(1, 1, 64, 1)} if dense else {"key_mask": visible[None]}
    assert steps(64, 640, wanted="", **options) == {("by query", "plain"): 3, ("by query", "tested"): 1}


def test_other_branches_are_skipped(steps):
    counts = steps(320, 320, wanted="", branch_ids=torch.arange(320)[None] // 64, causal=True)
    assert counts == {("by query", "plain"): 1 + 4 * 2}


def test_a_cache_costs_its_filled_length(steps):
    assert steps(64, 4096, wanted="", kv_lengths=torch.tensor([128])) == {("by query", "plain"): 2}


def test_unneeded_gradients_are_not_computed(steps):
    assert steps(64, 64, wanted="q") == {("by query", "plain"): 2}
    assert steps(64, 64, wanted="v") == {("by query", "plain"): 1, ("by key", "plain"): 1}


def cost_on_the_cpu(length, document):
    q = torch.randn(1, 2, length, 16, requires_grad=True)
    bias = RelativeBias.t5(torch.randn(8, 2, requires_grad=True), length, length)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, with_flops=True) as run:
        attention(q, q, q, segment_ids=torch.arange(length)[None] // document, bias=bias).sum().backward()
    events = [event for event in run.events() if event.name.startswith("aten::")]
    return sum(event.flops for event in events if "mm" in event.name), max(event.cpu_memory_usage for event in events)


@pytest.mark.parametrize("document", [1, 100])
def test_the_torch_backend_is_linear_in_length(document):
    (flops, largest), (more_flops, more_largest) = (cost_on_the_cpu(length, document) for length in (500, 5000))
    assert 0 < more_flops <= 11 * flops and more_largest <= 11 * largest
