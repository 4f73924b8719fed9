"""What only a real GPU can show."""

import pytest
import torch

import attnmask
from attnmask import Mask, RelativeBias
from tests.core.compare import check

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu_backend(backend):
    if backend.name == "torch":
        pytest.skip("runs on the CPU")
    return backend


def captured(step):
    """A replayable graph of `step`, and its result."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    return graph, result


def test_a_graph_follows_ids_changed_in_place(gpu_backend):
    qkv = [x.requires_grad_() for x in gpu_backend.qkv(2, 4, 2, 611, 611, 64)]
    ids = torch.zeros(2, 611, dtype=torch.long, device="cuda")

    def step():
        out = attnmask.attention(*qkv, segment_ids=ids, causal=True, backend=gpu_backend.name)
        return out.detach(), *torch.autograd.grad(out.sum(), qkv)

    graph, results = captured(step)
    ids.copy_(torch.arange(611) // 100)
    graph.replay()
    torch.testing.assert_close(results, step())


def test_a_decoding_graph_follows_the_growing_cache(gpu_backend):
    q, k, v = gpu_backend.qkv(2, 8, 2, 1, 5000, 128)
    lengths = torch.tensor([1, 900], device="cuda")

    def step():
        return attnmask.attention(q, k, v, kv_lengths=lengths, causal=True, backend=gpu_backend.name)

    graph, out = captured(step)
    for _ in range(3):
        lengths += 1111
        graph.replay()
        assert torch.equal(out, step())
        check(gpu_backend, q, k, v, kv_lengths=lengths, causal=True, wanted=())


def test_each_replay_drops_other_weights(triton_backend):
    q, k, v = triton_backend.qkv(1, 1, 1, 64, 64, 64)
    graph, out = captured(lambda: attnmask.attention(q, k, v, dropout_p=0.5))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


def test_nothing_waits_for_the_gpu(triton_backend):
    q, k, v = (x.requires_grad_() for x in triton_backend.qkv(2, 2, 2, 300, 300, 64))
    ids, table = torch.randint(3, (2, 300), device="cuda"), torch.randn(8, 2, device="cuda", requires_grad=True)
    offsets = torch.tensor([0, 7, 300], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        masks = [
            Mask(segment_ids=ids, block_starts=ids, window=(9, 9)),
            Mask.from_position_ids(attnmask.position_ids(ids)),
            Mask.from_dense((ids[:, :, None] == ids[:, None])[:, None], causal=True),
            Mask.from_cu_seqlens(offsets, offsets, 300, 300),
        ]
        outs = [
            attnmask.attention(q, k, v, mask, bias=RelativeBias.t5(table, 300, 300), dropout_p=0.1) for mask in masks
        ]
        sum(outs).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert table.grad.isfinite().all()


def test_a_side_stream(gpu_backend):
    q, k, v = gpu_backend.qkv(1, 2, 2, 300, 300, 64)
    want, late = gpu_backend.attention(q, k, v, causal=True), torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        out = gpu_backend.attention(late.copy_(q), k, v, causal=True)
    torch.cuda.synchronize()
    assert torch.equal(out, want)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_current(gpu_backend):
    other = gpu_backend._replace(device=torch.device("cuda", 1))
    with torch.cuda.device(0):
        check(other, *other.qkv(2, 4, 2, 300, 300, 64), segment_ids=torch.arange(300)[None] // 70, causal=True)


def test_a_hundred_forward_passes_repeat_every_bit(gpu_backend):
    q, k, v = gpu_backend.qkv(4, 8, 2, 2047, 2047, 128, dtype=torch.bfloat16)
    ids = torch.arange(2047)[None] // 150 % 5
    first = gpu_backend.attention(q, k, v, segment_ids=ids, causal=True)
    assert all(torch.equal(gpu_backend.attention(q, k, v, segment_ids=ids, causal=True), first) for _ in range(100))


@pytest.mark.parametrize("dim", [32, 64, 128, 256])
@pytest.mark.parametrize("packed", [False, True])
def test_the_tiles_of_long_rows(gpu_backend, dim, packed):
    rules = {"segment_ids": torch.arange(2049)[None] // 333, "pad_id": 2} if packed else {}
    check(gpu_backend, *gpu_backend.qkv(2, 8, 2, 2049, 2049, dim, dtype=torch.bfloat16), causal=True, **rules)


def test_memory_is_linear_with_a_learned_relative_bias(triton_backend):
    length = 32_768
    q, k, v = (x.requires_grad_() for x in triton_backend.qkv(1, 4, 4, length, length, 64))
    bias = RelativeBias.t5(torch.randn(32, 4, device="cuda", requires_grad=True), length, length)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attnmask.attention(
        q, k, v, bias=bias, segment_ids=torch.arange(length, device="cuda")[None] // 999
    ).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 10 * q.nbytes
