"""`attnmask.distributed.attention` against the single-process result."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import attnmask
from attnmask import distributed, reference
from tests.distributed.calls import assert_independent_rows, assert_same, kept_weights, random_case

both_strategies = pytest.mark.parametrize("strategy", ["heads", "gather"])


def mine(x, group=None):
    return x.tensor_split(dist.get_world_size(group), 2)[dist.get_rank(group)]


def random_shard(rng, length):
    cuts = sorted(rng.choice([0, length, *rng.choices(range(length), k=5)]) for _ in range(dist.get_world_size() - 1))
    return slice(*[0, *cuts, length][dist.get_rank() :][:2])


def check_random_calls(seeds):
    for seed in seeds:
        case, rng = random_case(seed), random.Random(seed)
        queries, keys = (random_shard(rng, case.leaves[name].shape[2]) for name in "qk")
        parts = {"q": queries, "k": keys, "v": keys}
        leaves = {name: x[:, :, parts[name]] if name in parts else x for name, x in case.leaves.items()}
        learned = [name for name in leaves if rng.random() < 0.8] or ["k"]
        for name in learned:
            leaves[name].requires_grad_()
        results = distributed.attention(
            *(leaves[name] for name in "qkv"),
            strategy=rng.choice([None, None, None, "gather"]),
            return_lse=True,
            **case.keywords(leaves),
        )
        torch.autograd.backward(results, [grad[:, :, queries] for grad in case.result_grads])
        for actual, expected in zip(results, case.results, strict=True):
            assert_same(actual, expected[:, :, queries], f"seed {seed}")
        for name in learned:
            grad, expected = leaves[name].grad.contiguous(), case.grads[name]
            if name not in parts:
                dist.all_reduce(grad)
            assert_same(grad, expected[:, :, parts[name]] if name in parts else expected, f"seed {seed}, d{name}")


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    "seeds", [range(80), pytest.param(range(80, 700), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_masks_options_and_shards(on_ranks, ranks, seeds):
    on_ranks(ranks, check_random_calls, [seed + 1000 * ranks for seed in seeds])


def check_packed(attend, strategy, dtype=torch.float32, device="cpu", length=50, group=None, **options):
    """The error against fp64 is at most twice that of plain PyTorch, plus a rounding."""
    ids = (torch.arange(length) * 2.5 / length).long()[None].to(device)
    rules = {"segment_ids": ids, "pad_id": 2, "causal": True}
    *whole, grad = (torch.randn(1, length, h, 16).transpose(1, 2).to(device, dtype) for h in (6, 2, 2, 6))

    def expected(precision):
        qkv = [x.to(precision).detach().requires_grad_() for x in whole]
        out, _ = reference.attention(*qkv, reference.allowed(length, length, device, **rules), dtype=precision)
        return out, *torch.autograd.grad(out, qkv, grad.to(precision))

    qkv = [mine(x, group).requires_grad_() for x in whole]
    out = attend(*qkv, strategy=strategy, group=group, **rules, **options)
    assert out.dtype == dtype and out.transpose(1, 2).is_contiguous()
    found = out, *torch.autograd.grad(out, qkv, mine(grad, group))
    for actual, exact, plain in zip(found, expected(torch.float64), expected(dtype), strict=True):
        bound = 2 * (plain - exact).abs().max() + torch.finfo(dtype).eps * exact.abs().max()
        assert (actual - mine(exact, group)).abs().max() <= bound


def check_dtype(strategy, dtype, device="cpu", length=50):
    check_packed(distributed.attention, strategy, dtype, device, length)


@both_strategies
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_accuracy_and_memory_order(on_ranks, strategy, dtype):
    on_ranks(3, check_dtype, strategy, dtype)


@pytest.mark.gpu
@both_strategies
def test_nccl(on_ranks, strategy):
    ranks = min(2, torch.cuda.device_count())
    on_ranks(ranks, check_dtype, strategy, torch.bfloat16, "cuda", 4500, backend="nccl")


def check_triton(strategy):
    check_packed(distributed.attention, strategy, backend="triton")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="uses Triton's interpreter")
@both_strategies
def test_triton_backend(on_ranks, strategy):
    on_ranks(2, check_triton, strategy)


def check_composition(strategy):
    def checkpointed(*args, **keywords):
        return checkpoint(distributed.attention, *args, use_reentrant=False, **keywords)

    def layer(q, k, v, **keywords):
        return distributed.attention(q * 1, k, v, **keywords) * 1

    check_packed(checkpointed, strategy)
    check_packed(torch.compile(layer, backend="aot_eager"), strategy)
    q = torch.randn(1, 2, 9, 4)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        out = distributed.attention(mine(q), mine(q), mine(q).bfloat16(), causal=True, strategy=strategy)
        torch.testing.assert_close(out, mine(attnmask.attention(q, q, q, causal=True)))


@both_strategies
def test_checkpointing_compile_autocast_and_inference_mode(on_ranks, strategy):
    on_ranks(2, check_composition, strategy)


def check_groups():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "dp"))
    torch.manual_seed(mesh["dp"].get_local_rank())
    group = mesh["cp"].get_group()
    check_packed(distributed.attention, "gather", group=group)
    check_packed(lambda *a, group, **kw: distributed.attention(*a, group=mesh["cp"], **kw), "heads", group=group)
    alone, _ = dist.new_subgroups(1)
    for strategy in ("heads", "gather"):
        check_packed(distributed.attention, strategy, group=alone)
    q = torch.randn(1, 2, 3, 4)
    with pytest.raises(ValueError, match="1D mesh"):
        distributed.attention(q, q, q, group=mesh)
    pair = dist.new_group([0, 1])
    if dist.get_rank() > 1:
        with pytest.raises(TypeError, match="includes this rank"):
            distributed.attention(q, q, q, group=pair)


def test_subgroups_and_meshes(on_ranks):
    on_ranks(4, check_groups)


def check_different_losses(strategy):
    whole = torch.randn(1, 2, 9, 4, dtype=torch.float64, requires_grad=True)
    out, lse = attnmask.attention(whole, whole, whole, causal=True, return_lse=True)
    (out[:, :, :5].sum() + lse[:, :, 5:].sum()).backward()
    x = mine(whole.detach()).requires_grad_()
    distributed.attention(x, x, x, causal=True, return_lse=True, strategy=strategy)[dist.get_rank()].sum().backward()
    assert_same(x.grad, mine(whole.grad), "dx")


@both_strategies
def test_one_rank_uses_the_output_and_another_the_lse(on_ranks, strategy):
    on_ranks(2, check_different_losses, strategy)


def check_empty_sizes(strategy):
    for batch, heads, q_len, kv_len in [(0, 2, 5, 5), (1, 0, 5, 5), (1, 2, 0, 5), (1, 2, 5, 0), (1, 2, 0, 0)]:
        for masking in ({}, {"causal": True}, {"mask": torch.ones(batch, 1, q_len, kv_len, dtype=torch.bool)}):
            q, k = (mine(torch.randn(batch, heads, length, 4)).requires_grad_() for length in (q_len, kv_len))
            out = distributed.attention(q, k, k, strategy=strategy, **masking)
            out.sum().backward()
            assert out.shape == q.shape and not (out.any() or q.grad.any() or k.grad.any())


@both_strategies
def test_empty_sizes(on_ranks, strategy):
    on_ranks(2, check_empty_sizes, strategy)


def check_dropout(strategy):
    def attend(*whole):
        v = mine(whole[2]).requires_grad_()
        out = distributed.attention(mine(whole[0]), mine(whole[1]), v, dropout_p=0.5, strategy=strategy)
        out.sum().backward()
        parts = [torch.empty(out.shape) for _ in range(2)]
        dist.all_gather(parts, out.detach().contiguous())
        weights = torch.cat(parts, 2)
        torch.testing.assert_close(v.grad[..., 0], mine(weights.sum(2)))
        return weights

    assert_independent_rows(kept_weights(attend, 1, 2, 64))


@both_strategies
def test_dropout_is_independent_across_ranks_and_the_same_in_both_passes(on_ranks, strategy):
    on_ranks(2, check_dropout, strategy)


def check_bytes(strategy, expected):
    """A rank's own part, which does not travel, is half of each buffer."""
    q, k, v = (torch.ones(1, heads, 64, 8, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 1, 1))
    buffer_at = {"all_to_all_single": 0, "all_gather_into_tensor": 0, "reduce_scatter_tensor": 1}
    spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in buffer_at}
    with mock.patch.multiple(dist, **spies):
        distributed.attention(q, k, v, causal=True, strategy=strategy).sum().backward()
    assert sum(call.args[buffer_at[name]].nbytes for name in spies for call in spies[name].mock_calls) / 2 == expected


def test_bytes_moved_are_as_documented(on_ranks):
    ranks, tokens, heads, kv_heads, sent_kv_heads, sizes = 2, 128, 4, 1, 2, 8 + 8
    unit = (ranks - 1) / ranks * tokens * sizes
    on_ranks(ranks, check_bytes, "heads", unit * (heads + sent_kv_heads) / ranks * (2 + 2))
    on_ranks(ranks, check_bytes, "gather", unit * (heads / ranks * (2 + 2) + kv_heads * (2 + 4)))
