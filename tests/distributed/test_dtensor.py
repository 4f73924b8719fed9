"""`attnmask.attention` on DTensors against the single-process result."""

import functools
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import attnmask
from tests.distributed.calls import assert_independent_rows, assert_same, kept_weights, random_case


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape)


def spread(x, mesh, placements):
    return distribute_tensor(x, mesh, placements, src_data_rank=None)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def check_random_calls(shape, seeds):
    mesh = mesh_of(*shape)
    for seed in seeds:
        case, rng = random_case(seed), random.Random(seed)

        def anywhere(x, rng=rng):
            choices = [Replicate(), *map(Shard, range(x.dim()))]
            return spread(x, mesh, rng.choices(choices, k=mesh.ndim))

        placements = rng.choices([Shard(0), Shard(1), Shard(2), Replicate()], [3, 4, 1, 1], k=mesh.ndim)
        leaves = {}
        for name, x in case.leaves.items():
            if name == "q" or (name in "kv" and rng.random() < 0.8):
                leaves[name] = spread(x, mesh, placements)
            else:
                leaves[name] = anywhere(x) if name in "kv" or rng.random() < 0.5 else x
            leaves[name].requires_grad_()
        keywords = case.keywords(leaves)
        if rng.random() < 0.3 and isinstance(keywords.get("mask"), attnmask.Mask) and not keywords["mask"]._any_q_len:
            keywords["mask"] = torch.utils._pytree.tree_map(anywhere, keywords["mask"])
        results = attnmask.attention(*(leaves[name] for name in "qkv"), return_lse=True, **keywords)
        assert all(list(x.placements) == placements for x in results)
        torch.autograd.backward(results, [spread(grad, mesh, placements) for grad in case.result_grads])
        for actual, expected in zip(results, case.results, strict=True):
            assert_same(whole(actual), expected, f"seed {seed}")
        for name, x in leaves.items():
            assert_same(whole(x.grad), case.grads[name], f"seed {seed}, d{name}")


@pytest.mark.parametrize("shape", [(2,), (3,), (2, 2)], ids=str)
@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 200), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_masks_options_and_placements(on_ranks, shape, seeds):
    ranks = torch.Size(shape).numel()
    on_ranks(ranks, check_random_calls, shape, [seed + 1000 * ranks for seed in seeds])


def compare(attend, mesh, placements, batch=4, heads=4, kv_heads=2, length=10):
    """`attend(q, k, v, ids, sinks)` gives the same on DTensors as packed causal attention does on plain tensors."""
    shapes = [(batch, length, count, 4) for count in (heads, kv_heads, kv_heads)]
    plain = [torch.randn(shape, dtype=torch.float64).transpose(1, 2) for shape in shapes]
    sharded = [spread(x, mesh, placements) for x in plain]
    sinks, ids = torch.randn(heads, dtype=torch.float64), torch.randint(2, (batch, length))
    found = []
    for function, qkv in ((attend, sharded), (packed, plain)):
        leaves = [x.requires_grad_() for x in (*qkv, sinks.clone())]
        out = whole(function(*leaves[:3], ids, leaves[3]))
        grads = torch.autograd.grad(out.square().sum(), leaves) if torch.is_grad_enabled() else ()
        found.append([out, *map(whole, grads)])
    assert_same(*found, attend)


def packed(q, k, v, ids, sinks):
    return attnmask.attention(q, k, v, segment_ids=ids, causal=True, sinks=sinks)


def packed_op(q, k, v, ids, sinks):
    return torch.ops.attnmask.attention(q, k, v, segment_ids=ids, causal=True, sinks=sinks)


def check_op():
    def only_dtensors(q, k, v, *others):
        return packed_op(q, k, v, *(spread(x, mesh_of(3), [Replicate()]) for x in others))

    for placement in (Shard(0), Shard(1)):
        compare(packed_op, mesh_of(3), [placement])
        with torch.inference_mode():
            compare(only_dtensors, mesh_of(3), [placement])
            compare(packed, mesh_of(3), [placement])


def test_the_op_and_inference_mode(on_ranks):
    on_ranks(3, check_op)


def check_rules_as_dtensors():
    mesh, placements = mesh_of(2, 2), [Shard(0), Shard(1)]

    def by_batch(x):
        return spread(x, mesh, [Shard(0), Replicate()])

    def pairs(ids):
        return (ids[:, None, :, None] == ids[:, None, None]).tril()

    def planned(plan):
        return lambda q, k, v, ids, sinks: attnmask.attention(q, k, v, plan(ids), sinks=sinks)

    for attend in (
        lambda q, k, v, ids, sinks: packed(q, k, v, by_batch(ids), sinks),
        lambda q, k, v, ids, sinks: packed_op(q, k, v, by_batch(ids), sinks),
        planned(lambda ids: attnmask.Mask(segment_ids=by_batch(ids), key_mask=ids >= 0, causal=True)),
        planned(lambda ids: by_batch(pairs(ids))),
    ):
        compare(attend, mesh, placements)
    positions = torch.tensor([[0, 1, 0], [0, 0, 1]])
    masks = [attnmask.Mask.from_position_ids(x) for x in (positions, by_batch(positions))]
    assert torch.equal(*(mask.to_dense() for mask in masks))


def test_rules_that_are_dtensors(on_ranks):
    on_ranks(4, check_rules_as_dtensors)


def check_bias_constructors():
    mesh, q = mesh_of(2), torch.randn(1, 4, 9, 4, dtype=torch.float64)
    for constructor, table, by_head in (
        (lambda table: attnmask.RelativeBias.t5(table, 9, 9), torch.randn(8, 4), Shard(1)),
        (lambda table: attnmask.RelativeBias.swin(table, (3, 3)), torch.randn(25, 4), Shard(1)),
        (lambda slopes: attnmask.RelativeBias.alibi(slopes, 9, 9), torch.rand(4), Shard(0)),
    ):
        found = []
        for x, weight in ((q, table.double()), (spread(q, mesh, [Shard(1)]), spread(table.double(), mesh, [by_head]))):
            whole(attnmask.attention(x, x, x, bias=constructor(weight.requires_grad_()))).square().sum().backward()
            found.append(whole(weight.grad))
        assert_same(*found, "the table's gradient")


def test_relative_bias_from_a_dtensor(on_ranks):
    on_ranks(2, check_bias_constructors)


def check_no_communication():
    mesh, placements = mesh_of(2, 2), [Shard(0), Shard(1)]
    q, k = (spread(torch.randn(2, heads, 10, 4), mesh, placements).requires_grad_() for heads in (4, 2))
    with CommDebugMode() as collectives:
        out = attnmask.attention(q, k, k, segment_ids=torch.randint(2, (2, 10)), causal=True, dropout_p=0.1)
        out.backward(out.detach())
    assert collectives.get_total_counts() == 0


def test_shards_of_batch_and_heads_need_no_communication(on_ranks):
    on_ranks(4, check_no_communication)


def check_other_placements():
    mesh, x = mesh_of(2), torch.randn(1, 2, 5, 4, dtype=torch.float64)
    expected = attnmask.attention(x, x, x, causal=True)
    for q in (spread(x, mesh, [Shard(3)]), DTensor.from_local(x / 2, mesh, [Partial()])):
        out = attnmask.attention(q, q, q, causal=True)
        assert out.placements == (Replicate(),)
        assert_same(out.to_local(), expected, q.placements)
    q = spread(x, mesh, [Shard(1)])
    assert_same(whole(attnmask.scaled_dot_product_attention(q, q, q, is_causal=True)), expected, "the drop-in")
    with pytest.raises(TypeError, match="k and v must be too"):
        attnmask.attention(q, x, x)
    with pytest.raises(ValueError, match=r"sinks is on .* one mesh"):
        attnmask.attention(q, q, q, sinks=spread(torch.ones(2), mesh_of(1, 2), [Replicate()] * 2))
    with pytest.raises(TypeError, match="Pass DTensors to attnmask"):
        attnmask.distributed.attention(q, q, q)


def test_other_placements_and_mistakes(on_ranks):
    on_ranks(2, check_other_placements)


def check_dropout():
    def attend(placements, *qkv):
        return attnmask.attention(*(spread(x, mesh_of(2, 2), placements) for x in qkv), dropout_p=0.5).full_tensor()

    for placements in ([Shard(0), Shard(1)], [Shard(1), Shard(1)]):
        assert_independent_rows(kept_weights(functools.partial(attend, placements), 2, 4, 64))
    torch.manual_seed(dist.get_rank())
    kept = kept_weights(functools.partial(attend, [Replicate(), Shard(1)]), 1, 2, 64).float()
    on_rank_0 = kept.clone()
    dist.broadcast(on_rank_0, 0)
    assert torch.equal(kept, on_rank_0)


def test_dropout_is_independent_across_shards_and_equal_across_replicas(on_ranks):
    on_ranks(4, check_dropout)


def check_compiled(function, backend, kv_heads, dynamic):
    for _ in range(2 if backend == "inductor" else 1):  # the second time, from a cache that the ranks share
        compile_and_compare(function, backend, kv_heads, dynamic)


def compile_and_compare(function, backend, kv_heads, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    compare(compiled, mesh_of(2), [Shard(1)], batch=7, heads=6, kv_heads=kv_heads, length=10)
    if dynamic:
        with torch.compiler.set_stance("fail_on_recompile"):
            compare(compiled, mesh_of(2), [Shard(1)], batch=11, heads=6, kv_heads=kv_heads, length=13)


@pytest.mark.parametrize(
    ("function", "backend", "kv_heads", "dynamic"),
    [
        (packed, "aot_eager", 2, True),
        (packed_op, "aot_eager", 3, False),
        pytest.param(packed, "inductor", 3, True, marks=pytest.mark.slow),
        pytest.param(packed_op, "inductor", 2, False, marks=pytest.mark.slow),
    ],
)
def test_compile(on_ranks, function, backend, kv_heads, dynamic):
    on_ranks(2, check_compiled, function, backend, kv_heads, dynamic)
