"""The cases of test_compile.py: `python -m tests.compile_cases GPU CASE`."""

import sys

import torch

import attnmask
from attnmask import Mask, RelativeBias
from attnmask.core.gpu import gpu_of
from tests.offline import compiling_for
from tests.simulator import GPUS, assembler

TENSOR_MEMORY_COLUMNS = 512


def train(batch, heads, kv_heads, q_len, kv_len, dim, dtype=torch.bfloat16, backward=True, **options):
    shapes = (q_len, heads), (kv_len, kv_heads), (kv_len, kv_heads)
    qkv = [torch.empty(batch, *shape, dim, dtype=dtype).transpose(1, 2).requires_grad_() for shape in shapes]
    out = attnmask.attention(*qkv, backend="triton", **options)
    if backward:
        out.backward(torch.empty_like(out))


def packed(length):
    return {"segment_ids": torch.zeros(1, length, dtype=torch.long), "causal": True}


def learned(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def each_tile(compiled):
    """Every entry of a GPU's tables, but for those that `keep_their_registers` or a smaller GPU already compile."""
    capability = gpu_of(torch.device("cpu")).capability
    for dim in {80: (128, 256), 90: (32, 512)}.get(capability, (32, 64, 128, 256, 512)):
        train(80, 2, 1, 999, 1000, dim, **packed(1000))
    for dim in (32, 64, 512) * (capability != 80):
        train(80, 2, 1, 999, 1000, dim, torch.float32, **packed(1000))
    train(80, 2, 1, 1, 200, 256, backward=False, **packed(200))


def features(compiled):
    """All that needs memory at once, on each table's tiles; then the remaining options."""
    dense = torch.zeros(1, 1, 200, 200, dtype=torch.bool)
    for dtype, dim in (torch.float16, 128), (torch.float16, 256), (torch.float16, 512), (torch.float32, 256):
        bias = RelativeBias.alibi(2, 200, 200), learned(1, 2, 200, 200)
        train(2, 2, 1, 200, 200, dim, dtype, mask=dense, bias=bias, softcap=5.0, sinks=learned(2), dropout_p=0.1)
    branches = torch.zeros(1, 3001, dtype=torch.int32)
    train(1, 3, 1, 77, 3001, 72, branch_ids=branches, causal=True, bias=learned(1, 1, 1, 3001))
    train(1, 2, 2, 70, 70, 5, torch.float16, scale=-1.0)


def windows(compiled):
    for dtype, side in (torch.bfloat16, 7), (torch.float32, 8), (torch.bfloat16, 16):
        bias = RelativeBias.window(learned(2, (2 * side - 1) ** 2), (side, side))
        bias = bias.to_dense().to(dtype) if side != 8 else bias
        train(64, 2, 2, side**2, side**2, 16 if side == 16 else 32, dtype, bias=bias, **packed(side**2))
    assert {"attnmask_fwd_windows", "attnmask_bwd_dbias"} <= {kernel.name for _, kernel in compiled}


def planners(compiled):
    ids, flags, lengths = (
        torch.zeros(2, 99, dtype=torch.long),
        torch.zeros(2, 99, dtype=torch.bool),
        torch.zeros(2).int(),
    )
    Mask(causal=True, kv_len=99)
    Mask(segment_ids=flags, pad_id=0, block_starts=flags)
    everything = {"segment_ids": ids, "q_segment_ids": ids.byte(), "key_mask": flags, "branch_ids": ids, "causal": True}
    Mask.from_dense(
        torch.zeros(2, 2, 99, 99, dtype=torch.bool), **everything, kv_lengths=lengths, q_offset=lengths, window=(3, 0)
    )
    Mask.from_dense(torch.zeros(2, 1, 96, 96, dtype=torch.bool))
    Mask.from_cu_seqlens(lengths, lengths, 9, 9)
    names = {kernel.name.removeprefix("attnmask_plan_") for _, kernel in compiled}
    assert names == {"groups", "tokens", "bits", "intervals", "offsets"}


def fast_path(compiled):
    """A head size whose strides are no multiple of 16 still gets Hopper's products and 16-byte asynchronous copies."""
    train(64, 3, 3, 611, 611, 72, **packed(611))
    attention_kernels = [kernel.asm["ptx"] for _, kernel in compiled[2:]]
    assert len(attention_kernels) == 3
    for ptx in attention_kernels:
        assert "wgmma.mma_async" in ptx and "cp.async.cg" in ptx and "ld.global.b16" not in ptx


def keep_their_registers(compiled):
    """On the common calls ptxas serialises no product, and spills little: nothing in the loop of the plain blocks."""
    for dim in (64, 72, 128, 256):
        train(64, 2, 2, 611, 611, dim, **packed(611))
        train(64, 2, 2, 4099, 4099, dim, causal=True)
    reports = [(x.name, launch.config[:8], assembler.report(x.asm["ptx"], x.name)) for launch, x in compiled]
    slow = [x for x in reports if x[2]["serialised"] or x[2]["spills_in_main_loop"] or x[2]["spilled_bytes"] > 128]
    assert not slow, "\n".join(map(str, slow))


def new_sizes_compile_nothing(compiled):
    for batch, length in ((3, 611), (1, 640), (16, 65), (17, 1009), (2, 128), (1, 97)):
        train(batch, 2, 2, length, length, 16, backward=False, **packed(length))
    assert len(compiled) == 3 * 6 and len({kernel.hash for _, kernel in compiled}) == 3


if __name__ == "__main__":
    gpu = GPUS[sys.argv[1]]
    with compiling_for(gpu) as compiled:
        globals()[sys.argv[2]](compiled)
        for kernel in {kernel.name: kernel for _, kernel in compiled}.values():  # ptxas must take one of each kind
            assembler.report(kernel.asm["ptx"], kernel.name)
    too_large = [
        (kernel.name, launch.config, kernel.metadata.shared)
        for launch, kernel in compiled
        if kernel.metadata.shared > gpu.shared_bytes or (kernel.metadata.tmem_size or 0) > TENSOR_MEMORY_COLUMNS
    ]
    assert compiled and not too_large, too_large
