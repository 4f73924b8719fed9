"""Tilings by GPU, and how far to split the streamed side. Nothing is tuned at run time."""

from typing import Literal, NamedTuple

from triton import cdiv, next_power_of_2

from attnmask.core.call import Call
from attnmask.core.gpu import GPU
from attnmask.triton_kernels.operands import SLICE

Kernel = Literal["fwd", "dq", "dkdv"]


class Tiling(NamedTuple):
    block_m: int  # rows that stay put. Those of queries are (token, head) pairs.
    block_n: int
    warps: int
    stages: int
    registers: int | None = None  # a cap, where the rarely taken tested loop would otherwise cost a resident block
    tested_n: int = 32  # the most rows of a tested block, whose loop should not be the one that needs the registers

    @property
    def options(self) -> tuple[int, int, int | None]:
        return self.warps, self.stages, self.registers


Table = dict[int, dict[Kernel, Tiling]]


def _row(fwd: tuple, dq: tuple, dkdv: tuple) -> dict[Kernel, Tiling]:
    return {"fwd": Tiling(*fwd), "dq": Tiling(*dq), "dkdv": Tiling(*dkdv)}


# Each table goes by the largest head size that an entry serves. These two fit 99 KiB of shared memory.
BITS_16 = {
    32: _row((64, 64, 4, 3), (64, 32, 4, 3), (64, 32, 4, 3)),
    64: _row((64, 64, 4, 3), (64, 64, 4, 3), (64, 32, 4, 3)),
    128: _row((64, 32, 4, 3), (64, 32, 4, 2), (64, 32, 4, 2)),
    256: _row((64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 4, 2)),
    512: _row((32, 32, 8, 1), (16, 16, 4, 1), (16, 16, 8, 1)),
}
FP32 = {
    32: _row((64, 32, 4, 3), (64, 32, 4, 3), (64, 32, 4, 2)),
    64: _row((64, 32, 4, 2), (64, 32, 4, 2), (64, 16, 4, 2)),
    512: _row((64, 32, 4, 3), (64, 32, 4, 3), (64, 32, 4, 3)),
}
# Overrides for GPUs with more shared memory.
AMPERE = {
    128: _row((128, 64, 8, 3), (64, 64, 4, 2), (64, 32, 4, 3)),
    256: _row((64, 32, 4, 3), (64, 32, 4, 2), (32, 32, 4, 2)),
}
HOPPER = {
    32: _row((64, 64, 4, 3, 168, 16), (64, 64, 4, 2, 168, 16), (64, 64, 4, 2, 168, 16)),
    64: _row((64, 64, 4, 3, 168, 16), (64, 64, 4, 2, 168, 16), (64, 64, 4, 2, None, 16)),
    96: _row((64, 64, 4, 2, 168, 16), (64, 32, 4, 3, 168, 16), (64, 64, 4, 2, None, 16)),
    128: _row((128, 64, 8, 3, None, 16), (128, 128, 8, 2, None, 16), (128, 64, 8, 3, None, 16)),
    256: _row((128, 64, 8, 2), (128, 32, 8, 3), (128, 32, 8, 3)),
}
# A block of 32 wastes less on short documents.
HOPPER_PACKED = {
    64: _row((64, 32, 4, 3, 128, 16), (64, 32, 4, 3, 128, 16), (64, 32, 4, 3, 168, 16)),
    128: _row((64, 32, 4, 3, 168, 16), (64, 32, 4, 2, 168, 16), (64, 32, 4, 3, None, 16)),
}
# A bias tile takes shared memory and, on narrow heads, more of the time than the keys do.
HOPPER_BIASED = {
    32: _row((128, 32, 4, 3, 128, 16), (128, 32, 4, 3, 128, 16), (64, 64, 4, 2, 168, 16)),
    64: HOPPER[64],
    128: _row((128, 64, 8, 3, None, 16), (128, 64, 8, 2, None, 16), (128, 32, 8, 3, None, 16)),
}
HOPPER_FP32 = {
    32: _row((128, 32, 8, 3, 128), (128, 32, 8, 2, 128), (64, 32, 4, 2, 168)),
    64: FP32[64],
    512: _row(*[(128, 64, 8, 3, None, 16)] * 3),
}
# With 64 rows, Triton 3.6 gives the pieces of dk and dv more tensor memory than there is.
BLACKWELL_FP32 = FP32 | {64: _row((64, 32, 4, 2), (64, 32, 4, 2), (32, 32, 4, 2))}
# The host cannot see the documents. Rows longer than this are taken to hold long ones.
LONGEST_PACKED_ROW = 12288

FEW_QUERIES = 16
MOST_SPLITS = 128
# Streamed elements (tokens x head size) below which a split does not pay for combining the parts.
_LEAST_SPLIT_WORK = 2**15


def _head_size(call: Call) -> int:
    return max(call.q.shape[3], call.v.shape[3])


def is_sliced(call: Call) -> bool:
    """Whether products read their operands a slice at a time: the pieces of a wide fp32 tile fit nowhere."""
    return call.q.element_size() == 4 and _head_size(call) > 64


def slices(call: Call, dim: int) -> int:
    """Among how many programs a result of this many columns is shared out."""
    return cdiv(dim, SLICE.value) if is_sliced(call) else 1


def sums_dk_and_dv_apart(call: Call) -> bool:
    """Whether the two together would fill a thread's registers. A launch for each costs one more product."""
    return is_sliced(call) or call.q.shape[3] + call.v.shape[3] > 256


def _tables(call: Call, gpu: GPU) -> list[Table]:
    """The first of these that has an entry for the head size decides."""
    if call.q.element_size() == 4:
        return [HOPPER_FP32 if gpu.capability == 90 else BLACKWELL_FP32 if 100 <= gpu.capability < 120 else FP32]
    if gpu.capability != 90:
        return [AMPERE, BITS_16] if gpu.shared_bytes >= 160 * 1024 and _head_size(call) > 64 else [BITS_16]
    if call.table is not None or (call.bias is not None and call.bias.shape[2] > 1):
        return [HOPPER_BIASED, HOPPER, BITS_16]
    packed = call.may_be_local and call.cells is None and call.q.shape[2] == call.k.shape[2] <= LONGEST_PACKED_ROW
    return [HOPPER_PACKED, HOPPER, BITS_16] if packed else [HOPPER, BITS_16]


def pick(kernel: Kernel, call: Call, group: int, gpu: GPU) -> Tiling:
    rows = call.q.shape[2] * group
    tiling = next(
        row[kernel] for table in _tables(call, gpu) for size, row in table.items() if size >= _head_size(call)
    )
    if call.softcap or call.seed is not None:  # these need the registers
        tiling = tiling._replace(registers=None)
    if kernel != "dkdv" and rows <= FEW_QUERIES < tiling.block_m:
        return tiling._replace(block_m=FEW_QUERIES, warps=4)
    if kernel != "dkdv" and rows <= 64 < tiling.block_m:
        return tiling._replace(block_m=64, warps=4)
    return tiling


def splits(programs: int, streamed: int, call: Call, tile_is_thin: bool, gpu: GPU) -> int:
    """Into how many parts to cut the streamed side so that the GPU is full, from shapes alone.

    A thin tile waits on memory, so it takes several programs on each SM to keep that busy.
    """
    wanted = gpu.sms * (4 if tile_is_thin else 1) // programs
    affordable = streamed * call.q.shape[3] // _LEAST_SPLIT_WORK
    if wanted == 1 and 3 * programs <= 2 * gpu.sms and affordable >= 12:
        return 3  # two waves of thirds
    return max(1, min(wanted, affordable, MOST_SPLITS))


def for_windows(call: Call, backward: bool) -> Tiling | None:
    """The tiling for many small windows that share a bias; None if the call is not of that kind."""
    batch, heads, q_len, _ = call.q.shape
    kv_len, fp32 = call.k.shape[2], call.q.element_size() == 4
    shared_bias = call.table is not None if call.bias is None else call.bias.shape[0] == 1 < call.bias.shape[2]
    if not shared_bias or batch < 8 or heads != call.k.shape[1] or _head_size(call) > 32 or q_len <= FEW_QUERIES:
        return None
    if not backward:  # beyond this, a whole row of the bias no longer fits the registers beside the scores
        return (Tiling(64, 64, 4, 2) if fp32 else Tiling(64, 64, 4, 3, 168)) if kv_len <= 64 else None
    return Tiling(64, 64, 4, 2) if max(q_len, kv_len) <= 64 else None


def for_bias_gradient(call: Call) -> Tiling:
    row_bytes = _head_size(call) * call.q.element_size()
    if row_bytes <= 64 and call.q.element_size() == 2:
        return Tiling(64, 64, 4, 3, 168)
    return (
        Tiling(64, 64, 4, 2) if row_bytes <= 128 else Tiling(64, 32, 4, 2) if row_bytes <= 512 else Tiling(16, 16, 4, 1)
    )


def member_splits(tiles: int, members: int, gpu: GPU) -> int:
    """Among how many programs to split the batch rows and heads that stream past one bias tile."""
    return max(1, min(cdiv(8 * gpu.sms, tiles), members // 4))


def combined_rows(dim: int) -> int:
    """The rows that one program takes when it combines splits: a vector for each thread."""
    return max(512 // next_power_of_2(max(dim, 16)), 1)
